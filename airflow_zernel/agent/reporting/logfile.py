"""The file in `log_dir` that holds all of a node's output."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, BinaryIO

from airflow_zernel.agent import threads
from airflow_zernel.agent.reporting.writer import BackgroundWriter

if TYPE_CHECKING:
    from collections.abc import Callable
    from pathlib import Path


class LogDirFile:
    """Appends lines in the background. While the disk hangs, lines that do not fit the queue are counted."""

    def __init__(self, path: Path, say: Callable[[str], None]) -> None:
        self._say = say
        self.opened = threads.submit(lambda: _open(path))
        self._writer = BackgroundWriter("writing to log_dir", self._write)
        self._missing = 0  # lines that were left out, and that the file does not mention yet
        self._has_warned = self._is_broken = False

    def wait_for_room(self) -> None:
        self._writer.wait_for_room()

    def append(self, tag: str, lines: list[str]) -> None:
        """Never waits. Only one thread at a time may call it."""
        if self._is_broken:
            return
        if self._writer.put(self._gap() + _format(tag, lines)):
            self._missing = 0
            return
        self._missing += len(lines)
        if not self._has_warned:
            self._has_warned = True
            self._say("WARNING: log_dir does not respond. The job continues, but the log file there will miss lines.")

    def close(self, hung_after: float) -> None:
        if self._missing:
            self._writer.put(self._gap(), force=True)
        if not self._writer.flush(hung_after):
            count = self._writer.unwritten_lines() + max(self._missing - 1, 0)
            self._is_broken = True
            self._say(f"WARNING: log_dir does not respond. The log file there may miss its last {count} lines.")

    def _gap(self) -> bytes:
        note = f"... {self._missing} lines are missing here, because log_dir did not respond."
        return _format("agent", [note]) if self._missing else b""

    def _write(self, data: bytes) -> None:
        if self._is_broken:
            return
        try:
            file = self.opened.result()
            file.write(data)
            file.flush()
        except OSError as error:
            self._is_broken = True
            self._say(f"WARNING: cannot write to log_dir, so the log file there ends here: {error}")


def _open(path: Path) -> BinaryIO:
    path = path.expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("ab")


def _format(tag: str, lines: list[str]) -> bytes:
    prefix = f"{time.strftime('%Y-%m-%dT%H:%M:%SZ', time.gmtime())} [{tag}] "
    return "".join(f"{prefix}{line}\n" for line in lines).encode(errors="replace")
