"""This machine as a pool of one host, which takes all of a job's nodes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from airflow_zernel.backends.hosts.arguments import LocalArguments
from airflow_zernel.backends.hosts.backend import HostsBackend
from airflow_zernel.backends.hosts.pool import Pool
from airflow_zernel.backends.hosts.session import Shell
from airflow_zernel.backends.hosts.target import PoolTarget
from airflow_zernel.core.backend import Backend

# These hold Airflow's database password, keys, connections and variables. A job gets only its own `secrets`.
_PRIVATE = ("AIRFLOW__", "AIRFLOW_CONN_", "AIRFLOW_VAR_", "_AIRFLOW")


def local_backend(target: Mapping[str, Any], *, is_stored: bool = False) -> Backend:
    """Make the backend of a user's `targets.local`, or of one that was stored."""
    settings = PoolTarget(**target) if is_stored else LocalArguments.from_arguments(target).resolve()
    return HostsBackend(settings, Pool(["localhost"], lambda _: LocalRoute(), settings.state_dir, [sys.executable]))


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
