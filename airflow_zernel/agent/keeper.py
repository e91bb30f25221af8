"""Follow a job's checkpoints while it trains. The disk is only touched in the background, since it may hang."""

from __future__ import annotations

import queue
import threading
import time
from typing import TYPE_CHECKING

from airflow_zernel.agent.declarations import is_url

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path

    from airflow_zernel.agent.declarations import Declaration
    from airflow_zernel.agent.layouts import Checkpoint
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.protocol import Status
    from airflow_zernel.agent.shelf import Shelf

SHORTEST_PAUSE = 1.0
PAUSE_FACTOR = 20  # a large or slow folder is searched less often


class Keeper:
    """Every node notes what its ranks declare. Node 0 also searches the folder."""

    def __init__(self, plan: Plan, node: int, shelf: Shelf | None, say: Callable[[str], None]) -> None:
        self._plan, self._node, self._shelf, self._say = plan, node, shelf, say
        self._status: Status = {}
        self._inbox: queue.SimpleQueue[Declaration | bool] = queue.SimpleQueue()  # a bool: the end, and if a success
        self._thread = threading.Thread(target=self._follow, args=(shelf,), daemon=True)
        self._launched = 0.0
        self._has_declared = False
        self._written: dict[Path, int] = {}  # each checkpoint as it was last dealt with
        self._inodes: dict[Path, int] = {}
        self._warned: set[str] = set()

    def status(self) -> Status:
        return self._status

    def prepare(self, resumed_from: str | None) -> None:
        """Before the ranks start: what is in the folder now is not theirs."""
        if resumed_from:
            self._status = {"checkpoint": resumed_from, "resumed_from": resumed_from}
        if self._shelf and self._node == 0:
            for checkpoint in self._shelf.checkpoints():
                self._is_overwritten(checkpoint)

    def start(self) -> None:
        self._launched = time.monotonic()
        if self._shelf:
            self._thread.start()

    def declared(self, declaration: Declaration) -> None:
        self._has_declared = True
        self._note(declaration["path"])
        if self._shelf and not is_url(declaration["path"]):
            self._inbox.put(declaration)

    def close(self, *, succeeded: bool, patience: float) -> None:
        if self._thread.is_alive():
            self._inbox.put(succeeded)
            self._thread.join(patience)

    def _follow(self, shelf: Shelf) -> None:
        search_at = 0.0
        while True:
            try:
                news = self._inbox.get(timeout=max(search_at - time.monotonic(), 0))
            except queue.Empty:
                news = None
            try:
                if isinstance(news, dict):
                    shelf.declare(news)
                if isinstance(news, bool):
                    return self._close(shelf, succeeded=news)
                if (began := time.monotonic()) >= search_at:
                    search_at = began + SHORTEST_PAUSE
                    newest = self._search(shelf)
                    search_at = max(search_at, began + PAUSE_FACTOR * (time.monotonic() - began))
                    if newest and self._is_overwritten(newest):
                        self._keep_spare(shelf, newest.path)
            except OSError as error:
                self._warn("notes", f"cannot keep notes in checkpoint_dir, so a later start may choose badly: {error}")
                if isinstance(news, bool):
                    return None

    def _close(self, shelf: Shelf, *, succeeded: bool) -> None:
        self._search(shelf)
        if not succeeded or self._node:
            return
        if not shelf.is_empty():
            shelf.finish()
        elif not is_url(self._status.get("checkpoint", "")):
            self._say(
                f"WARNING: the job succeeded, but left checkpoint_dir ({shelf.folder}) empty. A model that it saved in "
                "its working directory is about to be cleaned up. Tell the script where to save, with "
                '"{checkpoint_dir}" in args.'
            )

    def _search(self, shelf: Shelf) -> Checkpoint | None:
        """Return the newest whole checkpoint, if it is news."""
        for checkpoint in shelf.checkpoints() if self._node == 0 else ():
            if self._written.get(checkpoint.path) == checkpoint.written:
                if str(checkpoint.path) == self._status.get("checkpoint"):
                    break
            elif checkpoint.is_whole():
                if not self._has_declared:
                    self._note(str(checkpoint.path))
                return checkpoint
        return None

    def _is_overwritten(self, checkpoint: Checkpoint) -> bool:
        """Whether it is a file that was written in place of an earlier one. It is remembered for the next time."""
        path, earlier = checkpoint.path, self._inodes.get(checkpoint.path)
        self._written[path] = checkpoint.written
        if path.is_file():
            self._inodes[path] = path.stat().st_ino
        return earlier is not None and earlier == self._inodes[path]

    def _keep_spare(self, shelf: Shelf, file: Path) -> None:
        try:
            shelf.keep_spare(file)
        except OSError as error:
            self._warn("spare", f"a fault while {file} is being overwritten would lose it. It has no copy: {error}")

    def _note(self, path: str) -> None:
        self._status = {**self._status, "checkpoint": path, "saved": round(time.monotonic() - self._launched, 3)}

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._say(f"WARNING: {text}")
