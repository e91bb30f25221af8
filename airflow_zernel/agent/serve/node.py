"""One node of one generation, as its folder on the host shows it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast

from airflow_zernel.agent import protocol
from airflow_zernel.agent.serve import processes
from airflow_zernel.agent.serve.containers import Container
from airflow_zernel.agent.serve.disk import locked, read_json
from airflow_zernel.agent.serve.events import EventFiles

if TYPE_CHECKING:
    from contextlib import AbstractContextManager
    from pathlib import Path

    from airflow_zernel.agent.protocol import Ending, Status

# Why a node ended without a last status.
Loss = Literal["lease", "reboot", "disk", "agent", "folder"]


class JoinInfo(TypedDict):
    """How the other nodes join node 0."""

    token: str
    addresses: list[str]
    port: int


class StartInfo(TypedDict):
    """The content of start.json, which is written once, just before the agent is started."""

    boot: str | None
    link: JoinInfo | None  # None if another task had taken the node's GPUs, and nothing was started
    container: Container | None


class NodeSnapshot(TypedDict):
    """The state of one node, as its host reports it."""

    presence: Literal["starting", "up", "ended"]
    status: Status | None
    loss: Loss | None
    start_errors: list[str]  # the last lines of an engine or interpreter that could not start the agent


def folder_name(generation: int, index: int, created_at: float) -> str:
    """Generations start again at 1 once a record is forgotten, and must not find an old job's result in their place."""
    return f"{generation}-{index}-{int(created_at * 1000):x}"


def is_folder_name(name: str) -> bool:
    return bool(re.fullmatch("[0-9]+-[0-9]+-[0-9a-f]+", name))


class NodeFolder:
    """The files through which `serve` starts, observes and stops one node. The folder may not exist."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.generation, self.index = map(int, path.name.split("-")[:2])
        self.events = EventFiles(path)
        self.plan_file = path / "plan.json"
        self.status_file = path / "status.json"
        self.start_file = path / "start.json"
        self.stop_file = path / "stop"
        self._alive_file = path / "alive.lock"
        self._lost_file = path / "lost"

    def start_lock(self) -> AbstractContextManager[None]:
        """Hold this to start or stop the node, so that a stop comes either before the start or after it."""
        return locked(self.path / "start.lock")

    def start_info(self) -> StartInfo | None:
        return cast("StartInfo | None", read_json(self.start_file, keys=StartInfo.__annotations__))

    def status(self) -> Status | None:
        status = read_json(self.status_file)
        return cast("Status", status) if protocol.is_status(status) else None

    def has_last_status(self) -> bool:
        return is_last(self.status())

    def request_stop(self) -> bool:
        """Write the stop file, and return whether the folder shows that the node was started."""
        if not self.stop_file.exists():
            with self.start_lock():
                self.stop_file.touch()
        return self.start_info() is not None

    def note_folder_lost(self) -> None:
        self._lost_file.touch()

    def take_alive_lock(self) -> int:
        """Return a descriptor for the agent to inherit. Its lock goes with the agent, whoever gets its process id."""
        descriptor = os.open(self._alive_file, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return descriptor

    def is_alive(self) -> bool:
        try:
            with self._alive_file.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return bool(processes.of_node(self.path))
        except BlockingIOError:
            return True
        return False

    def snapshot(self, *, was_started: bool) -> NodeSnapshot:
        """A node is called ended only when nothing of it is left, so this also cleans up after a killed agent."""
        stopped = self.stop_file.exists()  # first: once it is there, whether the node was started cannot change
        if (start := self.start_info()) is None:
            return self._without_start_file(stopped=stopped, was_started=was_started)
        rebooted = start["boot"] != processes.boot_id()
        alive = not rebooted and self.is_alive()
        status = self.status()
        if alive and not (stopped and start["container"] and status is None):  # no agent would end a long pull
            return _snapshot("up" if status else "starting", status)
        if is_last(status):
            return _snapshot("ended", status)
        if not self.kill():
            return _snapshot("up", status)
        if stopped and start["link"] and (status is None or (self.path / processes.KILLED_FILE).exists()):
            return _snapshot("ended", status and self._as_stopped(status))
        loss = self._loss(start, rebooted)
        errors = self.events.last_plain_lines() if loss == "agent" and status is None else []
        return {**_snapshot("ended", status, loss), "start_errors": errors}

    def kill(self) -> bool:
        """Return whether nothing is left."""
        gone = processes.kill(self.path.__eq__)
        start = self.start_info()
        return (Container(*start["container"]).remove() if start and start["container"] else True) and gone

    def _without_start_file(self, *, stopped: bool, was_started: bool) -> NodeSnapshot:
        if not (stopped or was_started):
            return _snapshot("starting")
        if not stopped:  # it has lost its working folder, so it can neither train nor report
            return _snapshot("ended", None, "folder") if self.kill() else _snapshot("up")
        if processes.of_node(self.path):  # it has its grace, as after any stop
            return _snapshot("up")
        return _snapshot("ended", None, "folder" if self._lost_file.exists() else None)

    def _as_stopped(self, status: Status) -> Status:
        """The last status that the agent would have given, had it obeyed the stop."""
        message = "The job was asked to stop. The node did not stop within stop_grace, and was killed."
        requested: Ending = {"reason": "requested", "node": self.index, "peer": None, "message": message, "tail": []}
        changes: Any = {"state": "stopped", "ending": status.get("ending", requested)}
        return cast("Status", {**status, **changes})

    def _loss(self, start: StartInfo, rebooted: bool) -> Loss:
        if start["link"] is None:
            return "lease"
        if rebooted:
            return "reboot"
        with contextlib.suppress(FileNotFoundError):
            return "disk" if shutil.disk_usage(self.path).free < 2**20 else "agent"
        return "folder"


def is_last(status: Status | None) -> bool:
    return status is not None and status["state"] in protocol.ENDED


def _snapshot(
    presence: Literal["starting", "up", "ended"], status: Status | None = None, loss: Loss | None = None
) -> NodeSnapshot:
    return NodeSnapshot(presence=presence, status=status, loss=loss, start_errors=[])
