"""The patterns by which a cause is known from a process's last words. They are data, and a site can add its own."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from airflow_zernel.core import documents
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.model import Model
from airflow_zernel.core.spec import Cause
from airflow_zernel.core.text import read_text

MAX_FILE_BYTES = 64 * 1024  # each job's record carries a copy


def _quoted(pattern: object) -> object:
    if not isinstance(pattern, str):
        raise ValueError("should be in single quotes, or YAML does not read it as text")
    return pattern


def _checked(pattern: str) -> str:
    try:
        if re.search(pattern, ""):
            raise ValueError("should not match empty text, or it would match every failure")
    except re.error as error:
        raise ValueError(f"should be a regular expression: {error}") from None
    return pattern


class Signature(Model):
    cause: Literal[Cause, "echo"]
    patterns: Annotated[
        list[Annotated[str, BeforeValidator(_quoted), AfterValidator(_checked)]],
        Field(min_length=1),
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ]
    advice: str = ""

    @property
    def is_secondary(self) -> bool:
        """Whether a failure elsewhere would explain it."""
        return self.cause in ("echo", "network")

    @property
    def is_telling(self) -> bool:
        return self.cause != "unknown" and not self.is_secondary

    def find(self, lines: Sequence[str]) -> str | None:
        """The last line that matches."""
        return next((line for line in reversed(lines) if any(re.search(each, line) for each in self.patterns)), None)


@functools.cache
def built_in() -> list[Signature]:
    return load(str(Path(__file__).with_suffix(".yaml")))


def load(path: str | None) -> list[Signature]:
    """Read the file that `[zernel] signatures_file` names, if it names one."""
    if not path:
        return []
    where = f"[zernel] signatures_file ({path})"
    text = read_text(Path(os.path.expanduser(path)), where, max_bytes=MAX_FILE_BYTES)
    found = documents.parse(text, where, for_kubernetes=False)
    if len(found) > 1:
        raise BadSpec(f"{where} should hold one YAML document, but holds {len(found)}. Delete the --- between them.")
    entries = found[0] if found and found[0] else []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise BadSpec(f"{where} should be a YAML list of entries, each with a cause and patterns.")
    signatures = []
    for number, entry in enumerate(entries, 1):
        try:
            signatures.append(Signature.from_arguments(entry))
        except BadSpec as error:
            raise BadSpec(f"{where}, entry {number}: {error}") from None
    return signatures
