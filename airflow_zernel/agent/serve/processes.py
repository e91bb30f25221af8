"""Find and end a node's processes. They are known by their environment, since process ids are reused.

This file also runs as a detached program, which enforces a stop. So it imports nothing else of ours.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

FOLDER_VARIABLE = "ZERNEL_NODE_FOLDER"
GRACE_VARIABLE = "ZERNEL_NODE_STOP_GRACE"  # the first release did not set it
KILLED_FILE = "killed"  # in the node's folder: the node did not obey a stop in time
# After stop_grace, an agent that works needs a few seconds to kill its ranks and to look for a last checkpoint.
EXTRA_GRACE_SECONDS = 7


class NodeProcess(NamedTuple):
    """A process that belongs to a node, by what its environment says."""

    pid: int
    folder: Path
    stop_grace: float | None


def boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def scan() -> Iterator[NodeProcess]:
    """Yield the processes of all nodes of this login. Without /proc there are none, and we rely on the shims."""
    for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        environment = b"\0" + _read(pid, "environ")
        if folder := _variable(environment, FOLDER_VARIABLE):
            grace = _variable(environment, GRACE_VARIABLE)
            yield NodeProcess(int(pid), Path(folder), int(grace) if grace.isdecimal() else None)


def of_node(folder: Path) -> list[int]:
    return [process.pid for process in scan() if process.folder == folder]


def signal_agent(folder: Path) -> None:
    """Send SIGTERM to the node's agent, which then stops its ranks with their grace."""
    for pid in of_node(folder):
        program, command, *_ = *_read(pid, "cmdline").split(b"\0")[1:], b"", b""
        if program == os.fsencode(folder / "agent.pyz") and command in (b"run", b"serve"):
            _send(pid, signal.SIGTERM)


def kill(is_chosen: Callable[[Path], bool], timeout: float = 5) -> bool:
    """Kill the processes of the chosen node folders. Return False if one stays, as it does in a hung driver."""
    deadline = time.monotonic() + timeout
    while chosen := [process.pid for process in scan() if is_chosen(process.folder)]:
        for pid in chosen:
            _send(pid, signal.SIGKILL)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def enforce_stop(folder: Path, stop_grace: float, remove_container: list[str]) -> None:
    """Wait for the node to end, and kill it if it outlasts its grace. A hung disk does not delay this."""
    deadline = time.monotonic() + stop_grace + EXTRA_GRACE_SECONDS
    while (left := of_node(folder)) and time.monotonic() < deadline:
        while _read(left[0], "environ") and time.monotonic() < deadline:
            time.sleep(0.1)
    if left:
        note = threading.Thread(target=(folder / KILLED_FILE).touch, daemon=True)
        note.start()
        note.join(1)
        kill(folder.__eq__)
        if remove_container:
            subprocess.run(remove_container, check=False, timeout=60)


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""


def _variable(environment: bytes, name: str) -> str:
    return os.fsdecode(environment.partition(f"\0{name}=".encode())[2].partition(b"\0")[0])


def _send(pid: int, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, number)


if __name__ == "__main__":
    enforce_stop(Path(sys.argv[2]), float(sys.argv[3]), sys.argv[4:])
