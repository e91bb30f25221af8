"""Find and end what a node left running. Its processes are known by their environment, since ids are reused."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

VARIABLE = "ZERNEL_NODE_FOLDER"


def boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def kill(is_doomed: Callable[[Path], bool], patience: float = 5) -> bool:
    """Kill the processes of the node folders that `is_doomed`. False if one stays, as in a hung driver."""
    deadline = time.monotonic() + patience
    while doomed := [pid for pid, folder in _marked() if is_doomed(folder)]:
        for pid in doomed:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _marked() -> Iterator[tuple[int, Path]]:
    """Without /proc there are none, and the ranks' own shims have to do."""
    prefix = f"\0{VARIABLE}=".encode()
    for process in Path("/proc").glob("[0-9]*"):
        try:
            environment = b"\0" + (process / "environ").read_bytes()
        except OSError:
            continue
        if folder := environment.partition(prefix)[2].partition(b"\0")[0]:
            yield int(process.name), Path(os.fsdecode(folder))
