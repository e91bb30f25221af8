"""SSH hosts, reached with the login and keys of a stock `ssh` connection."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook, Connection
from airflow.sdk.log import mask_secret

from airflow_zernel.core.errors import BadSpec, ZernelError

if TYPE_CHECKING:
    from airflow_zernel.backends.hosts.login import Login
    from airflow_zernel.backends.hosts.ssh import SSHRoute
    from airflow_zernel.core.backend import Backend


class ZernelSSHHook(BaseHook):
    """It needs neither the SSH provider nor paramiko, and leaves the `ssh` connection type to that provider."""

    def __init__(self, conn_id: str = "ssh_default") -> None:
        super().__init__()
        self.conn_id = conn_id

    def backend(self, target: Mapping[str, Any]) -> Backend:
        """It fetches connections, reads files and decrypts keys, so an event loop has to call it in a thread."""
        from airflow_zernel.backends.hosts.ssh import ssh_backend
        from airflow_zernel.backends.hosts.target import SSHTarget

        settings = SSHTarget.from_arguments({**target, "conn_id": self.conn_id}).with_hostfile_read()
        connection = self.get_connection(self.conn_id)
        if not settings.hosts:
            settings = settings.but(hosts=_hosts(connection, "hosts: give hosts or hostfile, since"))
        jump = self._jump(settings.jump_conn_id, settings.known_hosts) if settings.jump_conn_id else None
        return ssh_backend(settings, _login(connection, settings.known_hosts), jump)

    def test_connection(self) -> tuple[bool, str]:
        """Log in to the connection's own host, and start the agent there."""

        async def greet(backend: Backend) -> None:
            try:
                await backend.records("")
            finally:
                await backend.close()

        try:
            with ThreadPoolExecutor(1) as thread:  # the caller's thread may have a running event loop
                thread.submit(asyncio.run, greet(self.backend({}))).result()
        except ZernelError as error:
            return False, str(error)
        return True, "Logged in, and started the agent."

    def _jump(self, conn_id: str, known_hosts: str | None) -> SSHRoute:
        from airflow_zernel.backends.hosts.hostfile import parse_address
        from airflow_zernel.backends.hosts.ssh import SSHRoute

        connection = self.get_connection(conn_id)
        has_own = connection.extra_dejson.keys() & {"known_hosts", "host_key", "no_host_key_check"}
        address = parse_address(_hosts(connection, "jump_conn_id:")[0])
        return SSHRoute(address, _login(connection, None if has_own else known_hosts))


def _hosts(connection: Connection, lead: str) -> list[str]:
    from airflow_zernel.backends.hosts.hostfile import expand_hosts

    try:
        return expand_hosts(connection.host or "")
    except ValueError as error:
        raise BadSpec(f"{lead} the host field of the connection {connection.conn_id} is of no use: {error}.") from None


def _login(connection: Connection, known_hosts: str | None) -> Login:
    from airflow_zernel.backends.hosts.login import read_login

    login = read_login(
        connection.conn_id,
        user=connection.login,
        port=connection.port,
        password=connection.password,
        extra=connection.extra_dejson,
        known_hosts=known_hosts,
    )
    for secret in {login.password, login.key, login.passphrase}:
        if secret:
            mask_secret(secret)
    return login
