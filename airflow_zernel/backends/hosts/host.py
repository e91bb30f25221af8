"""A host as all jobs of an event loop share it: one session, opened again whenever it is lost."""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from airflow_zernel.agent.serve.wire import Reply
from airflow_zernel.backends.hosts.session import CLOSED, REQUEST_SECONDS, Lost, Session, Shell
from airflow_zernel.backends.sharing import spawn
from airflow_zernel.core.errors import Refused, Unreachable

LONGEST_PAUSE = 5
# Rejected logins in quick succession get an address banned.
LONGEST_PAUSE_WHEN_REFUSED = 120


class Route(Hashable, Protocol):
    """A way to a host. Equal routes share a session."""

    async def open(self, on_answer: Callable[[], None]) -> Shell:
        """Call `on_answer` at the first sign that the host is there. Raises `Refused` or `Unreachable`."""


class Host:
    def __init__(self, route: Route, state_dir: str) -> None:
        self.pythons: list[str] = []  # that jobs have named, and that can serve where the host has no other
        self.disk = ""
        self._route, self._state_dir = route, state_dir
        self._session: Session | None = None
        self._trouble: Refused | Unreachable | None = None
        self._dialled: float | None = time.monotonic()  # None once the host has given a sign, or an error
        self._news = asyncio.Event()
        self._closed = False
        self._keeper = self._start_keeper()

    @property
    def is_connected(self) -> bool:
        return self._session is not None and not self._session.end.done()

    @property
    def unanswered_for(self) -> float | None:
        """Seconds, while the first attempt to reach it has had no answer at all."""
        return None if self._dialled is None else time.monotonic() - self._dialled

    async def request(self, op: str, args: dict[str, Any], data: bytes = b"") -> Reply:
        """Every request is safe to repeat. A host that is known to be down fails at once."""
        for _ in range(2):
            with contextlib.suppress(Lost):
                return await (await self._live_session()).request(op, args, data)
        return await (await self._live_session()).request(op, args, data)

    async def close(self) -> None:
        self._closed = True
        while self._keeper.cancel():  # more than once if `wait_for` swallows it, as it can before Python 3.12
            await asyncio.wait([self._keeper], timeout=10)

    async def _live_session(self) -> Session:
        while not (self._session and self.is_connected):
            if self._closed:
                raise Unreachable(CLOSED)
            if self._keeper.done():  # a loop that shuts down cancels every task, and its jobs then save their place
                self._trouble, self._keeper = None, self._start_keeper()
            if self._trouble:
                raise type(self._trouble)(str(self._trouble))
            await self._news.wait()
        return self._session

    def _start_keeper(self) -> asyncio.Task[None]:
        keeper = spawn(self._keep())
        keeper.add_done_callback(lambda _: self._announce(None))
        return keeper

    def _announce(self, trouble: Refused | Unreachable | None) -> None:
        self._trouble, self._dialled = trouble, None
        self._news.set()
        self._news.clear()

    def _note_answer(self) -> None:
        self._dialled = None

    async def _keep(self) -> None:
        pause = 0.25
        while True:
            try:
                await self._hold_session()
                pause = 0.25
            except Unreachable as error:
                self._announce(error)
                pause = min(2 * pause, LONGEST_PAUSE)
            except Exception as error:
                # A host that is booting or shutting down refuses too, and that must not end a job's watch.
                self._announce((Unreachable if self.disk else Refused)(str(error) or repr(error)))
                pause = min(4 * max(pause, 1), LONGEST_PAUSE_WHEN_REFUSED)
            await asyncio.sleep(pause * random.uniform(0.5, 1))

    async def _hold_session(self) -> None:
        async with contextlib.aclosing(Session(await self._route.open(self._note_answer))) as session:
            try:
                await asyncio.wait_for(session.open([*self.pythons], self._state_dir), REQUEST_SECONDS)
            except asyncio.TimeoutError:
                raise Unreachable("its shell does not answer. Does a start-up file wait for input?") from None
            self._session, self.disk = session, session.disk
            self._announce(None)
            if not isinstance(why := await asyncio.shield(session.end), Lost):
                self._announce(why)
