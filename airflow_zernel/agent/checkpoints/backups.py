"""Backups of checkpoints. A script that overwrites its only checkpoint would have none while it saves."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
from typing import TYPE_CHECKING

from airflow_zernel.agent.checkpoints import formats

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from pathlib import Path

BLOCK = 8 * 2**20
ROOM_FACTOR = 2  # for the copy, and so that the script can still save once more


class Backups:
    """One job's copy of the file that it overwrites in place. There are two only while a new one is being made."""

    def __init__(self, folder: Path, job: str) -> None:
        self._folder, self._draft = folder, folder / f".draft-{job}"
        self._half_written = folder / f".half-written-{job}"
        self._kept: set[Path] = set()

    def written(self, file: Path) -> int | None:
        """Return when the content of the file's backup was saved, if it has one. A power cut can damage that too."""
        backup = self.path_of(file)
        with contextlib.suppress(OSError):
            written = backup.stat().st_mtime_ns
            return None if formats.is_whole(backup) is False else written
        return None

    def make(self, file: Path, written: int, may_continue: Callable[[], bool]) -> bool:
        """Copy the version of that time, which is whole. Return False if `may_continue` interrupted the copy."""
        before = file.stat()
        if before.st_mtime_ns != written:
            return True
        self._half_written.unlink(missing_ok=True)
        if shutil.disk_usage(file).free < ROOM_FACTOR * before.st_size:
            raise OSError("the disk has too little free space")
        self._folder.mkdir(parents=True, exist_ok=True)
        try:
            with file.open("rb") as source, self._draft.open("wb") as copy:
                while block := source.read(BLOCK):
                    if not may_continue():
                        return False
                    copy.write(block)
                copy.flush()
                os.fsync(copy.fileno())
            shutil.copymode(file, self._draft)
            os.utime(self._draft, ns=(written, written))
            is_same = (file.stat().st_mtime_ns, self._draft.stat().st_size) == (written, before.st_size)
            if is_same and formats.is_whole(self._draft) is not False:
                self._draft.replace(self.path_of(file))
                self._keep_only({self.path_of(file)})
        finally:
            self._draft.unlink(missing_ok=True)
        return True

    def restore(self, file: Path) -> None:
        """Restore in place, since the script may look for the file itself. A fault in between loses nothing."""
        target = file.resolve()
        self._half_written.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # it is kept until the next backup, on a disk that has links
            os.link(target, self._half_written)
        shutil.move(str(self.path_of(file)), str(target))

    def drop(self, file: Path) -> None:
        self.path_of(file).unlink(missing_ok=True)

    def take_over(self, own: Iterable[Path], others: Iterable[Path]) -> None:
        """Delete the backups of all but these files. Whoever deletes a checkpoint does not want it back."""
        self._kept = set(self._folder.glob("[!.]*")) - set(map(self.path_of, others))
        self._keep_only(self._kept & set(map(self.path_of, own)))

    def clear(self) -> None:
        self._kept |= {self._draft, self._half_written}
        self._keep_only(set())
        with contextlib.suppress(OSError):
            self._folder.rmdir()

    def _keep_only(self, backups: set[Path]) -> None:
        for backup in self._kept - backups:
            backup.unlink(missing_ok=True)
        self._kept = backups

    def path_of(self, file: Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(file)).hexdigest()[:16]
