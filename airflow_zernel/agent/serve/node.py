"""One node of one generation, as its folder shows it."""

from __future__ import annotations

import fcntl
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, cast

from airflow_zernel.agent.protocol import ENDED, Status
from airflow_zernel.agent.serve import processes
from airflow_zernel.agent.serve.containers import Container
from airflow_zernel.agent.serve.disk import locked, private_folder, read_json

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

# A reply is parsed in one go on an event loop that every trigger shares.
REPLY_BYTES = 128 * 1024
LONGEST_LINE = 16 * 2**20


class Link(TypedDict):
    """How the other nodes join node 0."""

    token: str
    addresses: list[str]
    port: int


class Start(TypedDict):
    """Written once, just before the agent is started."""

    boot: str | None
    link: Link | None  # None if the node's GPUs had gone, and nothing was started
    container: Container | None


class Sight(TypedDict):
    state: str  # absent, starting, up or ended
    status: Status | None
    loss: str | None  # why it ended without a last status: lease, reboot, disk or agent


def folder_name(generation: int, index: int, submitted: float) -> str:
    """Generations start again at 1 once a record is forgotten, and must not find an old job's result in their place."""
    return f"{generation}-{index}-{int(submitted * 1000):x}"


class Node:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.events = folder / "events.jsonl"
        self.status_file = folder / "status.json"
        self.start_file = folder / "start.json"
        self.stop_file = folder / "stop"
        self._alive = folder / "alive.lock"

    def deciding(self) -> AbstractContextManager[None]:
        """Held to start or stop it, so that a stop comes either before the start or after it."""
        return locked(private_folder(self.folder) / "start.lock")

    def start(self) -> Start | None:
        return cast("Start | None", read_json(self.start_file))

    def stop(self) -> None:
        if not self.stop_file.exists():
            with self.deciding():
                self.stop_file.touch()

    def sign_of_life(self) -> int:
        """A descriptor for the agent to inherit. Its lock goes with the agent, whoever gets its process id."""
        descriptor = os.open(self._alive, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def is_alive(self) -> bool:
        try:
            with self._alive.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def look(self) -> Sight:
        """A node is only called ended when nothing of it is left, so this also clears up after a killed agent."""
        stopped = self.stop_file.exists()  # first: once it is there, whether the node was started cannot change
        if (start := self.start()) is None:
            return Sight(state="ended" if stopped else "absent", status=None, loss=None)
        rebooted = start["boot"] != processes.boot_id()
        alive = not rebooted and self.is_alive()
        status = read_json(self.status_file)
        if alive and not (stopped and start["container"] and status is None):  # no agent would end a long pull
            return Sight(state="up" if status else "starting", status=status, loss=None)
        if status and status.get("state") in ENDED:
            return Sight(state="ended", status=status, loss=None)
        if not self.kill():
            return Sight(state="up", status=status, loss=None)
        loss = None if stopped and status is None and start["link"] else self._loss(start, rebooted)
        return Sight(state="ended", status=status, loss=loss)

    def kill(self) -> bool:
        """Say whether nothing is left."""
        gone = processes.kill(lambda folder: folder == self.folder)
        start = self.start()
        return (Container(*start["container"]).remove() if start and start["container"] else True) and gone

    def output(self, offset: int, ended: bool) -> tuple[bytes, bool]:
        """Whole lines from `offset` on, and whether there are more."""
        try:
            with self.events.open("rb") as file:
                file.seek(offset)
                data = file.read(REPLY_BYTES)
                more = len(data) == REPLY_BYTES
                rest = file.readline(LONGEST_LINE) if more else b""
        except FileNotFoundError:
            return b"", False
        data += rest
        if ended or len(rest) == LONGEST_LINE:
            return data, more
        return data[: data.rfind(b"\n") + 1], more

    def signature(self) -> tuple[Any, ...]:
        """Differs whenever the agent has said something, and is cheap enough to take many times a second."""
        return _stamp(self.events), _stamp(self.status_file)

    def _loss(self, start: Start, rebooted: bool) -> str:
        if start["link"] is None:
            return "lease"
        if rebooted:
            return "reboot"
        return "disk" if shutil.disk_usage(self.folder).free < 2**20 else "agent"


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        stat = os.stat(path)
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns
