"""Reach a host over SSH, directly or through a jump host."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

import asyncssh

from airflow_zernel.backends.remote.session import ChannelClosed, Shell
from airflow_zernel.backends.remote.ssh.address import Address
from airflow_zernel.backends.remote.ssh.handshake import Handshake
from airflow_zernel.backends.remote.ssh.login import Login
from airflow_zernel.backends.remote.ssh.sshconfig import SSHConfig
from airflow_zernel.backends.sharing import Shared
from airflow_zernel.core.backoff import Backoff
from airflow_zernel.core.errors import Refused, Unreachable

# It logs every channel at INFO, and Airflow would put that in a task's log.
logging.getLogger("asyncssh").setLevel(logging.WARNING)

MAX_JUMPS = 8
# A stock sshd drops new connections at random while ten others are logging in.
THROTTLED_SECONDS = 30

_JUMPS: Shared[_JumpConnection] = Shared()


@dataclass(frozen=True)
class SSHRoute:
    """The way to a host over SSH: its address, the login, and the jump host if there is one."""

    address: Address
    login: Login
    jump: SSHRoute | None = None

    async def open(self, on_answer: Callable[[], None]) -> Shell:
        async with contextlib.AsyncExitStack() as stack:
            connection = await (await asyncio.to_thread(self._with_configured_jumps)).connect(stack, on_answer)
            try:
                # Any login shell can run one bare word. The rest goes to its standard input.
                process: asyncssh.SSHClientProcess[bytes] = await connection.create_process(
                    "/bin/sh", encoding=None, request_pty=False
                )
            except (asyncssh.Error, OSError) as error:
                raise Unreachable(f"no session could be opened: {error}") from None
            return Shell(
                process.stdin.write,
                _ChannelReader(process.stdout),
                _ChannelReader(process.stderr),
                stack.pop_all().aclose,
            )

    async def connect(
        self, stack: contextlib.AsyncExitStack, on_answer: Callable[[], None]
    ) -> asyncssh.SSHClientConnection:
        """The connection, and its share in that of the jump host, last until `stack` is closed."""
        tunnel = None
        if jump := self.jump:
            shared = _JUMPS.acquire(jump, lambda: _JumpConnection(jump))
            stack.push_async_callback(_JUMPS.release, jump)
            tunnel = await shared.connection()
        connection = await self._log_in(tunnel, on_answer)
        stack.callback(connection.abort)
        return connection

    def _with_configured_jumps(self, depth: int = 0) -> SSHRoute:
        """asyncssh would follow a ProxyJump itself, but anew for each host, and with none of our checks."""
        if depth > MAX_JUMPS:
            raise Refused(f"ProxyJump in ~/.ssh/config forms a loop. Set it to none for {self.address.host}.")
        jump = self.jump
        if jump is None:
            for address in SSHConfig(self.address, self.login).jumps:
                jump = SSHRoute(address, self.login.for_configured_jump(), jump)
        return SSHRoute(self.address, self.login, jump and jump._with_configured_jumps(depth + 1))

    async def _log_in(
        self, tunnel: asyncssh.SSHClientConnection | None, on_answer: Callable[[], None]
    ) -> asyncssh.SSHClientConnection:
        config = await asyncio.to_thread(SSHConfig, self.address, self.login)
        deadline, backoff = time.monotonic() + THROTTLED_SECONDS, Backoff(longest=4)
        while True:
            attempt = Handshake(config, self.login, tunnel, on_answer)
            try:
                return await attempt.run()
            except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError):
                if time.monotonic() > deadline:
                    raise Unreachable("its sshd closes new connections") from None
            except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
                raise attempt.explain(error) from None
            await backoff.sleep()


class _JumpConnection:
    """One connection to a jump host carries the connections to all hosts behind it."""

    def __init__(self, route: SSHRoute) -> None:
        self._route = route
        self._attempt: asyncio.Task[asyncssh.SSHClientConnection] | None = None
        self._held = contextlib.AsyncExitStack()

    async def connection(self) -> asyncssh.SSHClientConnection:
        attempt = self._attempt
        if (
            attempt is None
            or attempt.cancelled()
            or (attempt.done() and (attempt.exception() or attempt.result().is_closed()))
        ):
            attempt = self._attempt = asyncio.create_task(self._reconnect())
        try:
            return await asyncio.shield(attempt)
        except (Refused, Unreachable) as error:
            raise type(error)(f"jump host {self._route.address.host}: {error}") from None

    async def close(self) -> None:
        while self._attempt and self._attempt.cancel():
            await asyncio.wait([self._attempt], timeout=10)
        await self._held.aclose()

    async def _reconnect(self) -> asyncssh.SSHClientConnection:
        await self._held.aclose()
        return await self._route.connect(self._held, lambda: None)


class _ChannelReader:
    def __init__(self, reader: asyncssh.SSHReader[bytes]) -> None:
        self._reader = reader

    async def read(self, n: int) -> bytes:
        try:
            return await self._reader.read(n)
        except (asyncssh.Error, OSError) as error:
            if "keepalive" in str(error):
                raise Unreachable("it does not answer") from None
            raise ChannelClosed from None
