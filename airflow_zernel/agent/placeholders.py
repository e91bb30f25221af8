"""Replace the placeholders `{checkpoint_dir}` and `{checkpoint}` with paths, and `{checkpoint_step}` with a number."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable

PLACEHOLDER = re.compile(r"(?<!\$)\{(checkpoint_dir|checkpoint)\}")
# A shell line falls into quoted stretches, escaped characters and the rest.
STRETCH = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^'"\\]+""", re.DOTALL)


def uses(placeholder: str, texts: Iterable[str]) -> bool:
    """After a `$`, the same letters are a shell's variable."""
    return any(re.search(rf"(?<!\$)\{{{placeholder}\}}", text) for text in texts)


def fill(text: str, values: dict[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: values[match[1]], text)


def fill_step(text: str, step: int | None) -> str:
    return re.sub(r"(?<!\$)\{checkpoint_step\}", str(step), text)


def fill_shell_line(line: str, values: dict[str, str]) -> str:
    """A path stays one word, and is never run, whatever quotes its placeholder stands in."""

    def in_stretch(stretch: re.Match[str]) -> str:
        mark = stretch[0][0] if stretch[0][0] in "'\"" else ""
        return fill(stretch[0], {name: _quoted(value, mark) for name, value in values.items()})

    return STRETCH.sub(in_stretch, line)


def _quoted(value: str, mark: str) -> str:
    return value if not value or shlex.quote(value) == value else f"{mark}{shlex.quote(value)}{mark}"
