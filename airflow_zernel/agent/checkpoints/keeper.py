"""Decide which file needs a backup, and keep that fresh."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from airflow_zernel.agent.checkpoints import series

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from airflow_zernel.agent.checkpoints.checkpoint import Checkpoint
    from airflow_zernel.agent.checkpoints.directory import CheckpointDir
    from airflow_zernel.agent.reporting.warner import Warner

MAX_REMEMBERED = 1000


class BackupKeeper:
    """A file is backed up if it was overwritten in place last time, or else if it has no step in its name."""

    def __init__(self, directory: CheckpointDir, warn: Warner) -> None:
        self._directory, self._warn = directory, warn
        self._inodes: dict[Path, int] = {}
        self._due: Checkpoint | None = None

    def note(self, checkpoint: Checkpoint) -> None:
        """Call it with each new whole checkpoint."""
        if not checkpoint.is_file:
            return
        file = checkpoint.source
        with contextlib.suppress(FileNotFoundError):
            earlier, self._inodes[file] = self._inodes.pop(file, None), file.stat().st_ino
            if len(self._inodes) > MAX_REMEMBERED:
                del self._inodes[next(iter(self._inodes))]
            is_numbered = bool(series.position(checkpoint, self._directory.folder))
            if not is_numbered if earlier is None else earlier == self._inodes[file]:
                self._due = checkpoint
            else:
                self._directory.backups.drop(file)

    def work(self, may_continue: Callable[[], bool]) -> None:
        due = self._due
        try:
            if due and not self._directory.backups.make(due.source, due.written, may_continue):
                return
        except FileNotFoundError:  # the script has deleted it
            pass
        except OSError as error:
            self._warn.once(
                "backup",
                f"cannot back up {due and due.source}, so it is lost if the job fails while it overwrites the file: "
                f"{error}. If the script replaces it by renaming, set checkpoint_backups=False.",
            )
        self._due = None
