"""Renders the file that a target's `pod_template` names."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from airflow_zernel.core import documents
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.log import Log
from airflow_zernel.core.text import read_text


def with_rendered_file(target: dict[str, Any], folder: Path, render: Callable[[str], str], log: Log) -> dict[str, Any]:
    """Return the target with the rendered text in place of the file's name, if the file is a template of this task."""
    given = target["pod_template"]
    if not isinstance(given, str | Path) or documents.is_text(str(given)):
        return target
    try:
        path = folder / Path(str(given).strip()).expanduser()
        text = read_text(path, "pod_template", max_bytes=documents.MAX_SIZE)
    except BadSpec:  # The target's own check says so, as a failure of the job.
        return target
    if "{{" not in text and "{%" not in text:
        return target
    try:
        # A last line makes it YAML text, even if it renders to nothing.
        return {**target, "pod_template": f"{render(text)}\n# Rendered from: {path.name}\n"}
    except TemplateError as error:
        line = f"line {number}: " if (number := getattr(error, "lineno", None)) else ""
        log.warning(
            f"pod_template: {path} is passed as typed, because it is not valid Jinja for this task "
            f"({line}{error.message}). To have it rendered, put the braces that are not meant for Jinja between "
            "{% raw %} and {% endraw %}."
        )
        return target
