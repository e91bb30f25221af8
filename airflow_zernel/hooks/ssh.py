"""Check the login of a stock `ssh` connection. DAG files import this, so it loads no client library until it runs."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from airflow.sdk import BaseHook

from airflow_zernel.core import defaults
from airflow_zernel.core.errors import ZernelError

if TYPE_CHECKING:
    from airflow_zernel.core.backend import Backend


class ZernelSSHHook(BaseHook):
    """It needs neither the SSH provider nor paramiko, and leaves the `ssh` connection type to that provider."""

    def __init__(self, conn_id: str = defaults.SSH_CONN_ID) -> None:
        super().__init__()
        self.conn_id = conn_id

    def test_connection(self) -> tuple[bool, str]:
        """Log in to the connection's own host, and start the agent there."""
        from airflow_zernel.runtime.connections.pools import pool_backend

        try:
            with ThreadPoolExecutor(1) as thread:  # the caller's thread may have a running event loop
                thread.submit(asyncio.run, _greet(pool_backend(self.conn_id, {}))).result()
        except ZernelError as error:
            return False, str(error)
        return True, "Logged in, and started the agent."


async def _greet(backend: Backend) -> None:
    try:
        await backend.records.list("")
    finally:
        await backend.close()
