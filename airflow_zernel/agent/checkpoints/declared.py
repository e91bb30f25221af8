"""The notes in which the agents keep what scripts have declared with `training.checkpoint`."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_zernel.agent.checkpoints import declarations, layouts
from airflow_zernel.agent.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    from airflow_zernel.agent.checkpoints.declarations import Declaration

LAYOUT = "training.checkpoint"
KEPT_DECLARATIONS = 20
NOTE = re.compile(r"declared-(\d+)(?:-(.+))?\.json")  # the first release's has no job


class DeclaredCheckpoints:
    """Each node of each job has a note of its own."""

    def __init__(self, folder: Path, job: str, node: int) -> None:
        self._folder, self._own = folder, folder / f"declared-{node}-{job}.json"

    def add(self, declaration: Declaration) -> None:
        earlier = [each for each in _read(self._own) if each["path"] != declaration["path"]]
        self._folder.mkdir(exist_ok=True)
        draft = self._own.with_suffix(".new")
        draft.write_text(json.dumps([declaration, *earlier][:KEPT_DECLARATIONS]))
        draft.replace(self._own)

    def all(self) -> list[tuple[Checkpoint, str | None]]:
        """Return node 0's before node 1's, and the newest first. One that is as it was declared comes with its job."""
        notes = [(match, file) for file in self._folder.glob("*.json") if (match := NOTE.fullmatch(file.name))]
        found = [(int(match[1]), match[2], each) for match, file in notes for each in _read(file)]
        found.sort(key=lambda each: (each[0], -each[2]["written"]))
        return [_as_checkpoint(declaration, job) for _, job, declaration in found]


def _as_checkpoint(declaration: Declaration, job: str | None) -> tuple[Checkpoint, str | None]:
    """A checkpoint that has been overwritten since it was declared is judged by its layout, if it has one."""
    path, known = Path(declaration["path"]), None
    with contextlib.suppress(OSError):
        known = layouts.recognise(path)
    is_unchanged = declarations.is_unchanged(declaration)
    if known and not is_unchanged:
        return known._replace(path=path, layout=LAYOUT), None
    step = known.step if known else None
    return Checkpoint(path, path, LAYOUT, declaration["written"], step, lambda: is_unchanged, path.is_file()), job


def _read(file: Path) -> list[Declaration]:
    try:
        return list(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return []
