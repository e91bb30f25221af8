"""The hook that tests an `ssh` connection. DAG files import this, so it loads no client library until it runs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from airflow.sdk import BaseHook

from airflow_zernel.core import defaults
from airflow_zernel.core.blocking import run_blocking
from airflow_zernel.core.errors import ZernelError

if TYPE_CHECKING:
    from airflow_zernel.core.backend import Backend


class ZernelSSHHook(BaseHook):
    """Tests an `ssh` connection as a job would use it. It needs neither the SSH provider nor paramiko.

    :param conn_id: An ordinary `ssh` connection.
    """

    def __init__(self, conn_id: str = defaults.SSH_CONN_ID) -> None:
        super().__init__()
        self.conn_id = conn_id

    def test_connection(self) -> tuple[bool, str]:
        """Log in to the connection's own host, and start the agent there."""
        from airflow_zernel.bridge.connections.pools import pool_backend

        try:
            run_blocking(_log_in(pool_backend(self.conn_id, {})))
        except ZernelError as error:
            return False, str(error)
        return True, "Logged in, and started the agent."


async def _log_in(backend: Backend) -> None:
    try:
        await backend.records.list("")
    finally:
        await backend.close()
