"""A `checkpoint_dir` on disk: its checkpoints, and the notes that we keep about them in its `.zernel` folder."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_zernel.agent import lease
from airflow_zernel.agent.checkpoints import declarations, layouts
from airflow_zernel.agent.checkpoints.backups import Backups
from airflow_zernel.agent.checkpoints.layouts import Checkpoint

if TYPE_CHECKING:
    from airflow_zernel.agent.checkpoints.declarations import Declaration

KEPT_DECLARATIONS = 20
BEST = re.compile(r"(?i)(?<![a-z])best")


class CheckpointDir:
    """One node's view of `checkpoint_dir`. Every method reads or writes the disk."""

    def __init__(self, folder: str, node: int) -> None:
        self.folder = Path(folder)
        self._notes = self.folder / ".zernel"
        self._declared = self._notes / f"declared-{node}.json"
        self._finished = self._notes / "finished"
        self.backups = Backups(self._notes / "spares")
        self.lease: str | None = None  # the name of the one that this node holds

    def checkpoints(self, since: int = 0) -> list[Checkpoint]:
        """Return those written after `since`, whole or not, in the order in which to try them.

        A script that declares its checkpoints knows best: a newer file may be one of several that belong together.
        And a file that is called "best" often holds the weights alone.
        """
        found = sorted(layouts.find(self.folder), key=_recency, reverse=True)
        found.sort(key=lambda checkpoint: bool(BEST.search(checkpoint.path.name)))
        unique: dict[Path, Checkpoint] = {}
        for checkpoint in (*map(_as_checkpoint, self.declarations()), *found):
            if checkpoint.written > since:
                unique.setdefault(checkpoint.path, checkpoint)
        return list(unique.values())

    def declarations(self) -> list[Declaration]:
        """Return what the scripts have declared: node 0's before node 1's, and each node's newest first."""
        files = sorted(self._notes.glob("declared-*.json"), key=lambda file: _natural(file.name))
        return [declaration for file in files for declaration in _read(file)]

    def declare(self, declaration: Declaration) -> None:
        earlier = [each for each in _read(self._declared) if each["path"] != declaration["path"]]
        self._notes.mkdir(exist_ok=True)
        draft = self._declared.with_suffix(".new")
        draft.write_text(json.dumps([declaration, *earlier][:KEPT_DECLARATIONS]))
        draft.replace(self._declared)

    def is_empty(self) -> bool:
        files = (path.relative_to(self.folder) for path in self.folder.rglob("*") if path.is_file())
        return all(any(part.startswith(".zernel") for part in file.parts) for file in files)

    def finished_at(self) -> int:
        """Return when training last succeeded here, by the file system's clock, which also dates the checkpoints."""
        return self._finished.stat().st_mtime_ns if self._finished.exists() else 0

    def mark_finished(self) -> None:
        self._notes.mkdir(exist_ok=True)
        self._note_who_finished()
        self._finished.write_text('Training succeeded here. resume="auto" ignores checkpoints older than this file.\n')
        self.backups.clear()

    def disregard_success_of(self, leases: list[str]) -> None:
        """A generation that was cut off may have succeeded unseen. Its successor must still use its checkpoints."""
        for name in leases:
            with contextlib.suppress(FileNotFoundError, ValueError):
                before = int(lease.success_note(self.folder, name).read_text())
                os.utime(self._finished, ns=(before, before))

    def _note_who_finished(self) -> None:
        """The note holds the time of the success before this one. Of several nodes on one disk, the first writes it."""
        own = self.lease and lease.success_note(self.folder, self.lease)
        for note in self._notes.glob(lease.success_note(self.folder, "*").name):
            if note != own:
                note.unlink(missing_ok=True)
        if own:
            before = self.finished_at()
            with contextlib.suppress(FileExistsError), own.open("x") as file:
                file.write(str(before))


def fingerprint(path: Path) -> str:
    """Return a text that is equal on two disks only for checkpoints of the same step."""
    if layouts.TRAINER_FOLDER.fullmatch(path.name):
        return path.name
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, [path, *path.rglob("*")])):
        with file.open("rb") as source:
            while block := source.read(2**20):
                digest.update(block)
    return digest.hexdigest()


def _as_checkpoint(declaration: Declaration) -> Checkpoint:
    """A checkpoint that has been overwritten since it was declared is judged by its layout, if it has one."""
    path = Path(declaration["path"])
    if declarations.is_url(declaration["path"]) or not path.exists():
        return Checkpoint(path, 0, lambda _: False)
    if declarations.is_unchanged(declaration):
        return Checkpoint(path, declaration["written"], lambda _: True)
    with contextlib.suppress(OSError):
        if checkpoint := layouts.recognise(path):
            return checkpoint
    return Checkpoint(path, declaration["written"], lambda _: False)


def _read(file: Path) -> list[Declaration]:
    try:
        return list(json.loads(file.read_bytes()))
    except (OSError, ValueError):
        return []


def _recency(checkpoint: Checkpoint) -> tuple[int, list[str]]:
    return checkpoint.written, _natural(str(checkpoint.path))  # some file systems count whole seconds


def _natural(name: str) -> list[str]:
    return [part.zfill(20) for part in re.split(r"(\d+)", name)]
