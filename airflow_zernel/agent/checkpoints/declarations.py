"""What `training.checkpoint` records: that a checkpoint is whole, and enough to notice if it changes later."""

from __future__ import annotations

import contextlib
import os
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:
    from collections.abc import Iterator


class Declaration(TypedDict):
    """A checkpoint that the script has called whole, as it was at that moment."""

    path: str
    written: int  # when its newest file was written, in nanoseconds
    size: int


def is_url(path: str) -> bool:
    return "://" in path


def declare(path: str) -> Declaration:
    path = path if is_url(path) else os.path.abspath(path)
    files = list(_files(path))
    newest = max((file.st_mtime_ns for file in files), default=0)
    return {"path": path, "written": newest, "size": sum(file.st_size for file in files)}


def is_unchanged(declaration: Declaration) -> bool:
    """Return whether none of its files has been changed or deleted. Files may have been added."""
    sizes = [file.st_size for file in _files(declaration["path"]) if file.st_mtime_ns <= declaration["written"]]
    return bool(sizes) and sum(sizes) == declaration["size"]


def _files(path: str) -> Iterator[os.stat_result]:
    inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
    for file in inside if os.path.isdir(path) else [path]:
        with contextlib.suppress(OSError):
            yield os.stat(file)
