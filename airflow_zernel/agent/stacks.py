"""Ask a node's ranks where they are. `faulthandler` answers from C, so a rank that is stuck in a call answers too."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from pathlib import Path

from airflow_zernel.agent import processes
from airflow_zernel.agent.startup import STACK_SIGNAL

TIMEOUT = 3.0
FRAMES = 40
# A command can start several Pythons for one rank. These only serve or wait for the one that trains.
HELPER = re.compile(r"distributed/(run|launch)\.py|resource_tracker\.py|in _worker_loop|compile_worker|in _try_wait")
HELPER_TOP = re.compile(r"multiprocessing/connection\.py.*\n.*torch/multiprocessing/spawn\.py")


def collect(folder: str, node: int) -> dict[str, str]:
    """The main thread's stack, by rank, innermost call first. It is empty for a rank that does not answer."""
    named = {int(file.stem): file for file in Path(folder).glob("*.*")}
    files = [named[pid] for pid in processes.descendants() if pid in named]  # parents before their children
    for file in files:
        os.truncate(file, 0)
        processes.send(int(file.stem), getattr(signal, STACK_SIGNAL))
    limit, before, dumps = time.monotonic() + TIMEOUT, None, [""] * len(files)
    while time.monotonic() < limit and not (all(dumps) and dumps == before):
        time.sleep(0.1)
        before, dumps = dumps, [_main_thread(file) for file in files]
    stacks: dict[str, str] = {}
    for file, dump in sorted(zip(files, dumps), key=lambda pair: _is_helper(pair[1])):
        rank = file.suffix[1:]
        if rank.isdigit():
            stacks.setdefault(rank, dump)
        elif not _is_helper(dump):
            stacks[f"process {file.stem} of node {node}"] = dump
    # Shipped code is in a folder of each node's own, which would make equal stacks differ.
    own = re.compile(rf'(?<=File "){re.escape(os.path.dirname(folder))}/(work|script)/')
    return {name: own.sub("", "\n".join(dump.splitlines()[:FRAMES])) for name, dump in stacks.items()}


def _main_thread(file: Path) -> str:
    with contextlib.suppress(OSError):
        return file.read_text("utf-8", "replace").rpartition("(most recent call first):\n")[2].rstrip()
    return ""


def _is_helper(dump: str) -> bool:
    return bool(HELPER.search(dump) or HELPER_TOP.search(dump))
