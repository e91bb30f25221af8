"""Follow a job's checkpoints while it trains. The disk is only touched in the background, since it may hang."""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from airflow_zernel.agent import threads
from airflow_zernel.agent.checkpoints.declarations import is_url
from airflow_zernel.agent.checkpoints.directory import KEPT_DECLARATIONS

if TYPE_CHECKING:
    from collections.abc import Iterator
    from pathlib import Path

    from airflow_zernel.agent.checkpoints.declarations import Declaration
    from airflow_zernel.agent.checkpoints.directory import CheckpointDir
    from airflow_zernel.agent.checkpoints.layouts import Checkpoint
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.protocol import Status
    from airflow_zernel.agent.reporting.warner import Warner

MIN_PAUSE = 1.0
PAUSE_FACTOR = 20  # a large or slow folder is searched less often
MAX_DELETED_REMEMBERED = 1000  # a checkpoint that is being replaced is missing for a moment, so it is not forgotten
# A file with such a name is followed by another file, and is not overwritten.
NUMBERED = re.compile(r"(?i)(^|[\W_]|step|epoch|iter)\d+(?![a-z\d])")


class CheckpointTracker:
    """Knows the newest whole checkpoint. Every node notes what its ranks declare, and node 0 searches the folder."""

    def __init__(self, plan: Plan, node: int, directory: CheckpointDir | None, warn: Warner) -> None:
        self._plan, self._node, self._directory, self._warn = plan, node, directory, warn
        self._status: Status = {}
        self._unsaved: deque[Declaration] = deque(maxlen=KEPT_DECLARATIONS)
        self._succeeded: bool | None = None  # set when the job has ended
        self._has_news = threading.Event()
        self._thread: threading.Thread | None = None
        self._launched_at = 0.0
        self._has_declared = False
        self._written: dict[Path, int] = {}  # the version of each checkpoint that was last dealt with
        self._inodes: dict[Path, int] = {}
        self._needs_backup: Path | None = None  # a file that may be overwritten, and has no fresh backup yet

    def status(self) -> Status:
        return self._status

    def prepare(self, resumed_from: str | None) -> None:
        """Note what is in the folder before the ranks start, so that it is not taken for their work."""
        if resumed_from:
            self._status = {"checkpoint": resumed_from, "resumed_from": resumed_from}
        if not self._directory or self._node:
            return
        found = self._directory.checkpoints()
        with contextlib.suppress(OSError):  # `_follow` warns of a folder that it cannot work with
            self._directory.backups.drop_all_but(checkpoint.path for checkpoint in found)
        for checkpoint in found:
            if self._may_be_overwritten(checkpoint) and str(checkpoint.path) == resumed_from:
                self._needs_backup = checkpoint.path

    def start(self) -> None:
        self._launched_at = time.monotonic()
        if self._directory:
            self._thread = threads.start("following checkpoints", self._follow, self._directory)

    def add_declaration(self, declaration: Declaration) -> None:
        path = declaration["path"]
        if self._directory and not is_url(path):
            if not declaration["written"]:
                text = f"training.checkpoint() was given {path}, where there is no file. Call it after saving."
                self._warn.once("declared", text)
                return
            self._unsaved.append(declaration)
            self._has_news.set()
        self._has_declared = True
        self._set_newest(path)

    def close(self, *, succeeded: bool, timeout: float) -> None:
        """Search the folder one last time, and after a success mark it as finished."""
        if not self._thread:
            return
        self._succeeded = succeeded
        self._has_news.set()
        self._thread.join(timeout)
        if self._thread.is_alive():
            text = f"checkpoint_dir did not respond for {timeout:g} s, so the reported checkpoint may be an older one."
            self._warn.once("last search", text)

    def _follow(self, directory: CheckpointDir) -> None:
        search_at = 0.0
        while True:
            self._has_news.wait(max(search_at - time.monotonic(), 0))
            self._has_news.clear()
            succeeded = self._succeeded
            while self._unsaved:
                with self._warning_on_error():
                    directory.declare(self._unsaved.popleft())
            with self._warning_on_error():
                if succeeded is not None:
                    self._finish(directory, succeeded=succeeded)
                    return
                if (began := time.monotonic()) >= search_at:
                    search_at = began + MIN_PAUSE
                    newest = self._search(directory)
                    search_at = max(search_at, began + PAUSE_FACTOR * (time.monotonic() - began))
                    if newest and self._may_be_overwritten(newest):
                        self._needs_backup = newest.path
                    elif newest:
                        directory.backups.drop(newest.path)
                self._back_up(directory)
            if succeeded is not None:
                return

    @contextlib.contextmanager
    def _warning_on_error(self) -> Iterator[None]:
        with self._warn.on_error("following checkpoints"):
            try:
                yield
            except OSError as error:
                text = f"cannot keep notes in checkpoint_dir, so a restart may choose the wrong checkpoint: {error}"
                self._warn.once("notes", text)

    def _finish(self, directory: CheckpointDir, *, succeeded: bool) -> None:
        self._search(directory)
        if not succeeded:
            return
        if not directory.is_empty():
            directory.mark_finished()  # on every node, since each may have a disk of its own
        elif self._node == 0 and not is_url(self._status.get("checkpoint", "")):
            self._warn.once(
                "empty",
                f"the job succeeded, but left checkpoint_dir ({directory.folder}) empty. If it saved a model in its "
                'working directory, the clean-up deletes it. Tell the script where to save, with "{checkpoint_dir}" '
                "in args.",
            )

    def _search(self, directory: CheckpointDir) -> Checkpoint | None:
        """Return the newest whole checkpoint, if it is new."""
        found = directory.checkpoints() if self._node == 0 else []
        if len(self._written) > len(found) + MAX_DELETED_REMEMBERED:
            for path in self._written.keys() - {checkpoint.path for checkpoint in found}:
                del self._written[path]
                self._inodes.pop(path, None)
        for checkpoint in found:
            if self._written.get(checkpoint.path) == checkpoint.written:
                if str(checkpoint.path) == self._status.get("checkpoint"):
                    break
            elif checkpoint.is_whole():
                if not self._has_declared:
                    self._set_newest(str(checkpoint.path))
                return checkpoint
        return None

    def _may_be_overwritten(self, checkpoint: Checkpoint) -> bool:
        """Judge by how it replaced its last version, or by its name if it is new. Remember it for the next time."""
        path, earlier = checkpoint.path, self._inodes.get(checkpoint.path)
        self._written[path] = checkpoint.written
        if not path.is_file():
            return False
        self._inodes[path] = path.stat().st_ino
        return not NUMBERED.search(path.name) if earlier is None else earlier == self._inodes[path]

    def _back_up(self, directory: CheckpointDir) -> None:
        """A declaration, or the job's end, interrupts the copy."""
        file = self._needs_backup
        try:
            if file and not directory.backups.make(file, may_continue=lambda: not self._has_news.is_set()):
                return
        except FileNotFoundError:  # the script has deleted it
            pass
        except OSError as error:
            text = f"cannot back up {file}, so it is lost if the job fails while it overwrites the file: {error}"
            self._warn.once("backup", text)
        self._needs_backup = None

    def _set_newest(self, path: str) -> None:
        self._status = {**self._status, "checkpoint": path, "saved": round(time.monotonic() - self._launched_at, 3)}
