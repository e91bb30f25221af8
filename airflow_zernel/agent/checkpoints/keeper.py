"""Follow a job's checkpoints while it trains. The disk is only touched in the background, since it may hang."""

from __future__ import annotations

import contextlib
import queue
import re
import threading
import time
from typing import TYPE_CHECKING

from airflow_zernel.agent.checkpoints.declarations import is_url

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from airflow_zernel.agent.checkpoints.declarations import Declaration
    from airflow_zernel.agent.checkpoints.layouts import Checkpoint
    from airflow_zernel.agent.checkpoints.shelf import CheckpointDir
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.protocol import Status

MIN_PAUSE = 1.0
PAUSE_FACTOR = 20  # a large or slow folder is searched less often
# A file with such a name is followed by another, and not overwritten.
NUMBERED = re.compile(r"(?i)(^|[\W_]|step|epoch|iter)\d+(?![a-z\d])")


class CheckpointTracker:
    """Every node notes what its ranks declare. Node 0 also searches the folder."""

    def __init__(self, plan: Plan, node: int, directory: CheckpointDir | None, say: Callable[[str], None]) -> None:
        self._plan, self._node, self._directory, self._say = plan, node, directory, say
        self._status: Status = {}
        self._inbox: queue.SimpleQueue[Declaration | bool] = queue.SimpleQueue()  # a bool: the end, and if a success
        self._thread = threading.Thread(target=self._follow, args=(directory,), daemon=True)
        self._launched = 0.0
        self._has_declared = False
        self._written: dict[Path, int] = {}  # each checkpoint as it was last dealt with
        self._inodes: dict[Path, int] = {}
        self._exposed: Path | None = None  # a file that may be overwritten, and has no fresh spare yet
        self._warned: set[str] = set()

    def status(self) -> Status:
        return self._status

    def prepare(self, resumed_from: str | None) -> None:
        """Before the ranks start: what is in the folder now is not theirs."""
        if resumed_from:
            self._status = {"checkpoint": resumed_from, "resumed_from": resumed_from}
        if self._directory and self._node == 0:
            self._take_stock(self._directory, resumed_from)

    def start(self) -> None:
        self._launched = time.monotonic()
        if self._directory:
            self._thread.start()

    def declared(self, declaration: Declaration) -> None:
        path = declaration["path"]
        if self._directory and not is_url(path):
            if not declaration["written"]:
                self._warn("declared", f"training.checkpoint() was given {path}, where there is no file. Save first.")
                return
            self._inbox.put(declaration)
        self._has_declared = True
        self._note(path)

    def close(self, *, succeeded: bool, timeout: float) -> None:
        if self._thread.is_alive():
            self._inbox.put(succeeded)
            self._thread.join(timeout)

    def _take_stock(self, directory: CheckpointDir, resumed_from: str | None) -> None:
        found = directory.checkpoints()
        with contextlib.suppress(OSError):  # `_follow` warns of a folder that it cannot work with
            directory.backups.drop_all_but(checkpoint.path for checkpoint in found)
        for checkpoint in found:
            if self._may_be_overwritten(checkpoint) and str(checkpoint.path) == resumed_from:
                self._exposed = checkpoint.path

    def _follow(self, directory: CheckpointDir) -> None:
        search_at = 0.0
        while True:
            try:
                news = self._inbox.get(timeout=max(search_at - time.monotonic(), 0))
            except queue.Empty:
                news = None
            try:
                if isinstance(news, dict):
                    directory.declare(news)
                if isinstance(news, bool):
                    return self._close(directory, succeeded=news)
                if (began := time.monotonic()) >= search_at:
                    search_at = began + MIN_PAUSE
                    newest = self._search(directory)
                    search_at = max(search_at, began + PAUSE_FACTOR * (time.monotonic() - began))
                    if newest and self._may_be_overwritten(newest):
                        self._exposed = newest.path
                    elif newest:
                        directory.backups.drop(newest.path)
                self._back_up(directory)
            except OSError as error:
                self._warn("notes", f"cannot keep notes in checkpoint_dir, so a later start may choose badly: {error}")
                if isinstance(news, bool):
                    return None

    def _close(self, directory: CheckpointDir, *, succeeded: bool) -> None:
        self._search(directory)
        if not succeeded:
            return
        if not directory.is_empty():
            directory.finish()  # on every node, since each may have a disk of its own
        elif self._node == 0 and not is_url(self._status.get("checkpoint", "")):
            self._say(
                f"WARNING: the job succeeded, but left checkpoint_dir ({directory.folder}) empty. A model that it "
                "saved in its working directory is about to be cleaned up. Tell the script where to save, with "
                '"{checkpoint_dir}" in args.'
            )

    def _search(self, directory: CheckpointDir) -> Checkpoint | None:
        """Return the newest whole checkpoint, if it is news."""
        for checkpoint in directory.checkpoints() if self._node == 0 else ():
            if self._written.get(checkpoint.path) == checkpoint.written:
                if str(checkpoint.path) == self._status.get("checkpoint"):
                    break
            elif checkpoint.is_whole():
                if not self._has_declared:
                    self._note(str(checkpoint.path))
                return checkpoint
        return None

    def _may_be_overwritten(self, checkpoint: Checkpoint) -> bool:
        """By how it replaced its last version, or at first sight by its name. It is remembered for the next time."""
        path, earlier = checkpoint.path, self._inodes.get(checkpoint.path)
        self._written[path] = checkpoint.written
        if not path.is_file():
            return False
        self._inodes[path] = path.stat().st_ino
        return not NUMBERED.search(path.name) if earlier is None else earlier == self._inodes[path]

    def _back_up(self, directory: CheckpointDir) -> None:
        """A declaration, or the job's end, does not wait for the copy."""
        file = self._exposed
        try:
            if file and not directory.backups.keep(file, has_time=self._inbox.empty):
                return
        except FileNotFoundError:  # the script has deleted it
            pass
        except OSError as error:
            self._warn("spare", f"a fault while {file} is being overwritten would lose it. It has no copy: {error}")
        self._exposed = None

    def _note(self, path: str) -> None:
        self._status = {**self._status, "checkpoint": path, "saved": round(time.monotonic() - self._launched, 3)}

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._say(f"WARNING: {text}")
