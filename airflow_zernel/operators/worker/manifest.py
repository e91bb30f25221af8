"""Renders and reads the `manifest` argument, so that no Secret in it reaches what Airflow stores or logs."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.manifests.reading import ParsedManifest, objects_in, read, without_secrets
from airflow_zernel.core import documents
from airflow_zernel.core.arguments import CustomKindArguments
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.text import read_text

Render = Callable[[Any], Any]


class RenderedManifest:
    """The objects of a rendered manifest.

    An error is kept until `read`, since Airflow logs the whole template of a field that fails to render.
    """

    def __init__(self, given: Any, folder: Path, render: Render = lambda template: template) -> None:
        self._objects: list[Object] = []
        self._error: BadSpec | None = None
        try:
            self._objects = _load(given, folder, render)
        except BadSpec as error:
            self._error = error

    @property
    def shown(self) -> str:
        return f"# {self._error}" if self._error else documents.dump(map(without_secrets, self._objects))

    def read(self, namespace: str | None, custom_kind: Any, keep_name: bool | None) -> ParsedManifest:
        if self._error:
            raise self._error
        try:
            custom = None if custom_kind is None else CustomKindArguments.from_arguments(custom_kind).to_custom_kind()
        except BadSpec as error:
            raise BadSpec(f"custom_kind: {error}") from None
        return read(self._objects, namespace, custom, keep_name)


def _load(given: Any, folder: Path, render: Render) -> list[Object]:
    where = "manifest"
    given = _rendered(os.fspath(given) if isinstance(given, os.PathLike) else given, render, where)
    if isinstance(given, str) and given.strip() and not documents.is_text(given):
        path = folder / os.path.expanduser(given.strip())
        where = f"manifest: {path}"
        given = _rendered(read_text(path, where, max_bytes=documents.MAX_SIZE), render, where)
    return objects_in(given, where)


def _rendered(template: Any, render: Render, where: str) -> Any:
    try:
        return render(template)
    except TemplateError as error:
        line = f"line {number}: " if (number := getattr(error, "lineno", None)) else ""
        raise BadSpec(
            f"{where} cannot be rendered: {line}{error.message}. "
            "Put braces that are not meant for Jinja between {% raw %} and {% endraw %}."
        ) from None
