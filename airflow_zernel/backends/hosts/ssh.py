"""Reach a host over SSH, directly or through a jump host."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import random
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import asyncssh

from airflow_zernel.backends.hosts.backend import HostsBackend
from airflow_zernel.backends.hosts.hostfile import Address, parse_address
from airflow_zernel.backends.hosts.login import Login, parse_known_hosts
from airflow_zernel.backends.hosts.pool import Pool
from airflow_zernel.backends.hosts.session import CLOSED, Lost, Shell
from airflow_zernel.backends.hosts.target import SSHTarget
from airflow_zernel.backends.sharing import Shared
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.errors import Refused, Unreachable

# It logs every channel at INFO, and Airflow would put that in a task's log.
logging.getLogger("asyncssh").setLevel(logging.WARNING)

KEEPALIVE_SECONDS = 3
KEEPALIVES_MISSED = 3
HANDSHAKE_SECONDS = 60
# A stock sshd drops new connections at random while ten others are logging in.
THROTTLED_SECONDS = 30

_JUMPS: Shared[_Jump] = Shared()


def ssh_backend(target: SSHTarget, login: Login, jump: SSHRoute | None = None) -> Backend:
    assert target.hosts
    pythons = ["python3", target.python, "python"]
    pool = Pool(target.hosts, lambda name: SSHRoute(parse_address(name), login, jump), target.state_dir, pythons)
    return HostsBackend(target, pool, [*login.warnings(), *(jump.login.warnings() if jump else ())])


@dataclass(frozen=True)
class SSHRoute:
    address: Address
    login: Login
    jump: SSHRoute | None = None

    async def open(self, on_answer: Callable[[], None]) -> Shell:
        async with contextlib.AsyncExitStack() as stack:
            tunnel = None
            if jump := self.jump:
                shared = _JUMPS.acquire(jump, lambda: _Jump(jump))
                stack.push_async_callback(_JUMPS.release, jump)
                tunnel = await shared.connection()
            connection = await self.connect(tunnel, on_answer)
            stack.callback(connection.abort)
            try:
                # Any login shell can run one bare word. The rest goes to its standard input.
                process: asyncssh.SSHClientProcess[bytes] = await connection.create_process(
                    "/bin/sh", encoding=None, request_pty=False
                )
            except (asyncssh.Error, OSError) as error:
                raise Unreachable(f"no session could be opened: {error}") from None
            return Shell(process.stdin.write, _Stream(process.stdout), _Stream(process.stderr), stack.pop_all().aclose)

    async def connect(
        self, tunnel: asyncssh.SSHClientConnection | None, on_answer: Callable[[], None]
    ) -> asyncssh.SSHClientConnection:
        deadline, pause = time.monotonic() + THROTTLED_SECONDS, 0.2
        while True:
            attempt = _Attempt(self, tunnel, on_answer)
            try:
                return await attempt.run()
            except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError):
                if time.monotonic() > deadline:
                    raise Unreachable("its sshd closes new connections") from None
            except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
                raise attempt.explain(error) from None
            await asyncio.sleep(random.uniform(0, pause := min(2 * pause, 4)))


class _Jump:
    """One connection to a jump host carries the connections to all hosts behind it."""

    def __init__(self, route: SSHRoute) -> None:
        self._route = route
        self._attempt: asyncio.Task[asyncssh.SSHClientConnection] | None = None

    async def connection(self) -> asyncssh.SSHClientConnection:
        attempt = self._attempt
        if (
            attempt is None
            or attempt.cancelled()
            or (attempt.done() and (attempt.exception() or attempt.result().is_closed()))
        ):
            attempt = self._attempt = asyncio.create_task(self._route.connect(None, lambda: None))
        try:
            return await asyncio.shield(attempt)
        except (Refused, Unreachable) as error:
            raise type(error)(f"jump host {self._route.address.host}: {error}") from None

    async def close(self) -> None:
        attempt = self._attempt
        if attempt and not (attempt.cancel() or attempt.cancelled() or attempt.exception()):
            attempt.result().abort()


class _Stream:
    def __init__(self, reader: asyncssh.SSHReader[bytes]) -> None:
        self._reader = reader

    async def read(self, n: int) -> bytes:
        try:
            return await self._reader.read(n)
        except (asyncssh.Error, OSError) as error:
            if "keepalive" in str(error):
                raise Unreachable("it does not answer") from None
            raise Lost(CLOSED) from None


class _Attempt(asyncssh.SSHClient):
    """One try at logging in, which remembers enough to say what went wrong."""

    def __init__(
        self, route: SSHRoute, tunnel: asyncssh.SSHClientConnection | None, on_answer: Callable[[], None]
    ) -> None:
        self._address, self._login, self._tunnel = route.address, route.login, tunnel
        self._answered, self._on_answer = asyncio.Event(), on_answer
        self._user, self._host, self._port = "", route.address.host, 22
        self._has_entry = False
        self._offered: asyncssh.SSHKey | None = None

    async def run(self) -> asyncssh.SSHClientConnection:
        options = await asyncio.to_thread(self._options)
        connecting = asyncio.create_task(self._connect(options))
        connecting.add_done_callback(lambda _: self._answered.set())
        try:
            # A dead host is given up on soon, and a busy one gets time.
            await asyncio.wait_for(self._answered.wait(), self._login.timeout)
            return await asyncio.wait_for(connecting, HANDSHAKE_SECONDS)
        finally:
            connecting.cancel()

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._answered.set()
        self._on_answer()

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        """Asked only about a key that is not trusted."""
        self._offered = key
        return self._has_entry and self._login.allow_host_key_change

    def explain(self, error: Exception) -> Refused | Unreachable:
        if isinstance(error, asyncssh.PermissionDenied):
            return Refused(
                f"authentication failed for {self._user}. Check the login, and the key or password, of the connection "
                f"{self._login.conn_id}."
            )
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return Refused(self._distrust(error))
        if isinstance(error, asyncssh.KeyExchangeFailed):
            return Refused(f"{error.reason}. Check {self._login.known_hosts_name}, and the connection's algorithms.")
        if isinstance(error, asyncssh.ChannelOpenError):
            kind = Refused if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED else Unreachable
            return kind(f"the jump host does not forward to it: {error.reason}")
        if isinstance(error, socket.gaierror):
            kind = Unreachable if error.errno == socket.EAI_AGAIN else Refused
            return kind(f"the name {self._host} does not resolve: {error.strerror}.")
        if isinstance(error, FileNotFoundError | PermissionError) and error.filename:
            return Refused(f"{error.filename}, which ~/.ssh/config names, cannot be used: {error.strerror}.")
        if isinstance(error, ConnectionRefusedError):
            return Unreachable(f"nothing listens on port {self._port}")
        return Unreachable("it does not answer" if isinstance(error, OSError | asyncio.TimeoutError) else str(error))

    async def _connect(self, options: dict[str, Any]) -> asyncssh.SSHClientConnection:
        if self._login.key or self._login.look_for_keys:
            return await asyncssh.connect(**options)
        # asyncssh uses an agent only together with the keys in ~/.ssh.
        agent, keys = asyncssh.SSHAgentClient(os.environ.get("SSH_AUTH_SOCK", "")), None
        try:
            with contextlib.suppress(ValueError):  # there is no agent
                keys = await agent.get_keys()
            return await asyncssh.connect(**options, client_keys=keys or None, agent_path=None)
        finally:
            agent.close()

    def _options(self) -> dict[str, Any]:
        login, address = self._login, self._address
        options: dict[str, Any] = {
            "host": address.host,
            "port": address.port or login.port or (),
            "username": address.user or login.user or (),
        }
        configured = asyncssh.SSHClientConnectionOptions(**options, config=(), client_keys=None)  # by ~/.ssh/config
        self._user, self._host, self._port = configured.username, configured.host, configured.port
        if login.key:
            options |= {
                "client_keys": [login.client_key()],
                "client_certs": [],
                "agent_identities": None,
                "agent_path": None,
            }
        return options | {
            **json.loads(login.algorithms),
            "client_factory": lambda: self,
            "tunnel": self._tunnel or (),
            "known_hosts": self._trust(configured.known_hosts) if login.check_host_key else None,
            "password": login.password,
            "passphrase": login.passphrase,
            "keepalive_interval": KEEPALIVE_SECONDS,
            "keepalive_count_max": KEEPALIVES_MISSED,
            "agent_forwarding": False,
            "x11_forwarding": False,
        }

    def _trust(self, configured: Any) -> Any:
        if (text := self._login.known_hosts) is None:
            files = [Path(name).expanduser() for name in configured or ["~/.ssh/known_hosts"]]
            readable = [file for file in (*files, Path("/etc/ssh/ssh_known_hosts")) if os.access(file, os.R_OK)]
            text = "\n".join(file.read_text("utf-8-sig", "replace") for file in readable)
        entries, pinned = parse_known_hosts(text), self._login.pinned_keys()

        def match(host: str, address: str, port: int | None) -> tuple[Any, ...]:
            keys, authorities, revoked = entries.match(host, address, port)[:3]
            self._has_entry = bool(keys or pinned)
            return [*pinned, *keys], authorities, revoked

        return match

    def _distrust(self, error: asyncssh.HostKeyNotVerifiable) -> str:
        if self._offered is None:
            return f"{error.reason}."
        login, fingerprint = self._login, self._offered.get_fingerprint()
        name = self._host if self._port == 22 else f"[{self._host}]:{self._port}"
        entry = f"{name} {b' '.join(self._offered.export_public_key().split()[:2]).decode()}"
        if not self._has_entry:
            return f"its host key is unknown. If {fingerprint} is right, add this to {login.known_hosts_name}: {entry}"
        source = "the connection's host_key" if login.host_key else login.known_hosts_name
        return (
            f"its host key has changed, and differs from {source}. If the host was reinstalled and {fingerprint} "
            f"is right, replace its line in {login.known_hosts_name} with: {entry}"
        )
