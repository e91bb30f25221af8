"""Reach this machine as if it were a host."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable
from dataclasses import dataclass

from airflow_zernel.backends.remote.session import Shell

# These hold Airflow's database password, keys, connections and variables. A job gets only its own `secrets`.
_PRIVATE = ("AIRFLOW__", "AIRFLOW_CONN_", "AIRFLOW_VAR_", "_AIRFLOW")


@dataclass(frozen=True)
class LocalRoute:
    """The way to this machine: a shell as a subprocess."""

    async def open(self, on_answer: Callable[[], None]) -> Shell:
        on_answer()
        environment = {name: value for name, value in os.environ.items() if not name.startswith(_PRIVATE)}
        # So that `python3` is Airflow's own, unless `setup` activates another.
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])
        # In a session of its own, so that a signal to the worker leaves it there to stop the job.
        process = await asyncio.create_subprocess_exec(
            "/bin/sh", stdin=PIPE, stdout=PIPE, stderr=PIPE, env=environment, cwd="/", start_new_session=True
        )
        stdin, stdout, stderr = process.stdin, process.stdout, process.stderr
        assert stdin and stdout and stderr

        async def close() -> None:
            stdin.close()
            try:
                await asyncio.wait_for(process.communicate(), 5)
            except asyncio.TimeoutError:
                with contextlib.suppress(ProcessLookupError):
                    process.kill()

        return Shell(stdin.write, stdout, stderr, close)
