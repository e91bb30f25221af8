"""Runs as `sitecustomize` in every Python that a rank starts, so it imports next to nothing."""

from __future__ import annotations

import os
import sys

# Ignored by default, so it cannot harm a process that has since become another program.
STACK_SIGNAL = "SIGURG"


def on_interpreter_start() -> None:
    import importlib.machinery
    import importlib.util

    if folder := os.environ.get("ZERNEL_STACKS"):
        _offer_stacks(folder)
    # Ours hides the environment's own `sitecustomize`, which must still run.
    zipapp = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != zipapp])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _offer_stacks(folder: str) -> None:
    import atexit
    import contextlib
    import faulthandler
    import signal

    owner, rank = os.getpid(), os.environ.get("RANK", "")
    file = os.path.join(folder, f"{owner}.{rank if rank.isdigit() else 'none'}")

    def withdraw() -> None:
        with contextlib.suppress(OSError):
            if os.getpid() == owner:  # and not a fork
                os.unlink(file)

    with contextlib.suppress(OSError):
        faulthandler.register(getattr(signal, STACK_SIGNAL), os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND))
        atexit.register(withdraw)
