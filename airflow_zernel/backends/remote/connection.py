"""The connection to a host that all jobs of an event loop share: one session, opened again whenever it is lost."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from airflow_zernel.agent.serve.wire import REQUEST_SECONDS, Reply
from airflow_zernel.backends.remote.session import ChannelClosed, Session, Shell
from airflow_zernel.backends.sharing import spawn
from airflow_zernel.core.backoff import Backoff
from airflow_zernel.core.errors import Refused, Unreachable, ZernelError


class Route(Hashable, Protocol):
    """A way to a host. Equal routes share a session."""

    async def open(self, on_answer: Callable[[], None]) -> Shell:
        """Call `on_answer` at the first sign that the host is there. Raises `Refused` or `Unreachable`."""


class HostConnection:
    """Keeps a session to one host open. While there is none, requests fail with the reason."""

    def __init__(self, route: Route, state_dir: str) -> None:
        self.pythons: list[str] = []  # those that jobs have named, which can run `serve` if the host has no other
        self.disk = ""  # empty until the first session has opened
        self._route, self._state_dir = route, state_dir
        self._session: Session | None = None
        self._error: Exception | None = None
        self._waiting_since: float | None = time.monotonic()  # None once the host has given a sign, or an error
        self._changed = asyncio.Event()
        self._closed = False
        self._connector = self._start_connector()

    @property
    def is_connected(self) -> bool:
        return self._session is not None and not self._session.end.done()

    @property
    def unanswered_for(self) -> float | None:
        """For how many seconds the first attempt to reach the host has had no answer at all, or None once it has."""
        return None if self._waiting_since is None else time.monotonic() - self._waiting_since

    async def request(self, op: str, args: dict[str, Any], data: bytes = b"") -> Reply:
        """Every request is safe to repeat. A host that is known to be down fails at once."""
        for _ in range(2):
            with contextlib.suppress(ChannelClosed):
                return await (await self._live_session()).request(op, args, data)
        return await (await self._live_session()).request(op, args, data)

    async def close(self) -> None:
        self._closed = True
        while self._connector.cancel():  # more than once if `wait_for` swallows it, as it can before Python 3.12
            await asyncio.wait([self._connector], timeout=10)

    async def _live_session(self) -> Session:
        while not (self._session and self.is_connected):
            if self._closed:
                raise ChannelClosed
            if self._connector.done():  # a loop that shuts down cancels every task, and its jobs then save their place
                self._error, self._connector = None, self._start_connector()
            if self._error:
                raise type(self._error)(str(self._error))
            await self._changed.wait()
        return self._session

    def _start_connector(self) -> asyncio.Task[None]:
        connector = spawn(self._stay_connected())
        connector.add_done_callback(lambda _: self._announce(None))
        return connector

    def _announce(self, error: Exception | None) -> None:
        self._error, self._waiting_since = error, None
        self._changed.set()
        self._changed.clear()

    def _note_answer(self) -> None:
        self._waiting_since = None

    async def _stay_connected(self) -> None:
        # Rejected logins in quick succession get an address banned.
        usual, after_refusal = Backoff(), Backoff(first=5, longest=120)
        while True:
            backoff = usual
            try:
                await self._hold_session()
                usual.reset()
                after_refusal.reset()
            except Unreachable as error:
                self._announce(error)
            except Exception as error:
                # A host that is booting or shutting down refuses too, and that must not end a job's watch.
                reason = str(error) if isinstance(error, ZernelError) else f"{type(error).__name__}: {error}"
                self._announce(Unreachable(reason) if self.disk else Refused(reason))
                backoff = after_refusal
            await backoff.sleep()

    async def _hold_session(self) -> None:
        async with contextlib.aclosing(Session(await self._route.open(self._note_answer))) as session:
            try:
                await asyncio.wait_for(session.open([*self.pythons], self._state_dir), REQUEST_SECONDS)
            except asyncio.TimeoutError:
                raise Unreachable(
                    "its shell does not answer. A start-up file may be waiting for input, or a disk may be hanging."
                ) from None
            self._session, self.disk = session, session.disk
            self._announce(None)
            if not isinstance(why := await asyncio.shield(session.end), ChannelClosed):
                self._announce(why)
