"""Backups of checkpoints. A script that overwrites its only checkpoint would have none while it saves."""

from __future__ import annotations

import hashlib
import os
import shutil
from typing import TYPE_CHECKING

from airflow_zernel.agent.checkpoints import layouts

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from pathlib import Path

BLOCK = 8 * 2**20
ROOM_FACTOR = 3  # for the new copy beside the old one, and so that a backup never fills the disk


class Backups:
    """Copies of the checkpoint files that a script overwrites in place."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._draft = folder, folder / ".draft"

    def has(self, file: Path) -> bool:
        """Return whether the file has a whole backup. A power cut can damage the backup too."""
        return _is_whole(self._backup_of(file))

    def make(self, file: Path, may_continue: Callable[[], bool]) -> bool:
        """Return False if `may_continue` interrupted the copy. A large copy takes minutes."""
        before = file.stat()
        if not layouts.recognise(file):  # nobody could tell later whether it or its copy is whole
            return True
        if shutil.disk_usage(file).free < ROOM_FACTOR * before.st_size:
            raise OSError("the disk has too little free space")
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with file.open("rb") as source, self._draft.open("wb") as copy:
                while block := source.read(BLOCK):
                    if not may_continue():
                        return False
                    copy.write(block)
            if file.stat().st_mtime_ns == before.st_mtime_ns and _is_whole(self._draft):
                self._draft.replace(self._backup_of(file))
        finally:
            self._draft.unlink(missing_ok=True)
        return True

    def restore(self, file: Path) -> None:
        """Restore in place, since the script may look for the file itself. The replaced content is kept too."""
        shutil.copyfile(file, self._folder / f".half-written-{file.name}")
        shutil.copyfile(self._backup_of(file), file)

    def drop(self, file: Path) -> None:
        self._backup_of(file).unlink(missing_ok=True)

    def drop_all_but(self, files: Iterable[Path]) -> None:
        """Delete the backups of all other files. Whoever deletes a checkpoint does not want it back."""
        for backup in set(self._folder.glob("[!.]*")) - set(map(self._backup_of, files)):
            backup.unlink()

    def clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _backup_of(self, file: Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(file)).hexdigest()[:16]


def _is_whole(file: Path) -> bool:
    checkpoint = layouts.recognise(file)
    return checkpoint is not None and checkpoint.is_whole()
