"""A host as all jobs of an event loop share it: one session, opened again whenever it is lost."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Hashable
from typing import Any, Protocol

from airflow_zernel.agent.serve.wire import Reply
from airflow_zernel.backends.hosts.session import Lost, Session, Shell
from airflow_zernel.backends.sharing import spawn
from airflow_zernel.core.errors import Refused, Unreachable

REQUEST_SECONDS = 120
LONGEST_PAUSE = 5
# Rejected logins in quick succession get an address banned.
PAUSE_WHEN_REFUSED = 60


class Route(Hashable, Protocol):
    """A way to a host. Equal routes share a session."""

    async def open(self, *, known: bool) -> Shell:
        """`known`: it has worked before. Raises `Refused` or `Unreachable`."""


class Host:
    def __init__(self, route: Route, state_dir: str) -> None:
        self.pythons: list[str] = []  # that jobs have named, and that can serve where the host has no other
        self.disk = ""
        self._route, self._state_dir = route, state_dir
        self._state: Session | Refused | Unreachable | None = None  # None while an attempt is worth waiting for
        self._settled = asyncio.Event()
        self._keeper = spawn(self._keep())

    async def request(self, op: str, args: dict[str, Any], data: bytes = b"") -> Reply:
        """Every request is safe to repeat. A host that is known to be down fails at once."""
        for _ in range(2):
            with contextlib.suppress(Lost):
                return await self._request(op, args, data)
        return await self._request(op, args, data)

    async def close(self) -> None:
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        self._settle(Unreachable("the connection was closed"))

    async def _request(self, op: str, args: dict[str, Any], data: bytes) -> Reply:
        while self._state is None:
            await self._settled.wait()
        if not isinstance(session := self._state, Session):
            raise type(session)(str(session))
        try:
            return await asyncio.wait_for(session.request(op, args, data), REQUEST_SECONDS)
        except asyncio.TimeoutError:
            silence = Unreachable(f"no answer in {REQUEST_SECONDS} s. Is the disk that holds state_dir hanging?")
            if self._state is session:
                self._settle(silence)
            await session.close(silence)
            raise silence from None
        except Lost:
            if self._state is session:
                self._settle(None)
            raise

    def _settle(self, state: Session | Refused | Unreachable | None) -> None:
        self._state = state
        if state is None:
            self._settled.clear()
        else:
            self._settled.set()

    async def _keep(self) -> None:
        failures = 0
        while True:
            try:
                session = await self._open()
            except (Refused, Unreachable) as error:
                self._settle(error)
                failures += 1
                pause = PAUSE_WHEN_REFUSED if isinstance(error, Refused) else min(failures / 2, LONGEST_PAUSE)
                await asyncio.sleep(pause * random.uniform(0.5, 1))
            else:
                failures = 0
                await self._use(session)

    async def _open(self) -> Session:
        try:
            session = Session(await self._route.open(known=bool(self.disk)))
        except (OSError, ValueError) as error:
            raise Refused(str(error)) from error
        try:
            await asyncio.wait_for(session.open([*self.pythons], self._state_dir), REQUEST_SECONDS)
        except BaseException as error:
            await session.close(Lost("the connection closed"))
            if isinstance(error, asyncio.TimeoutError):
                raise Unreachable("its shell does not answer. Does a start-up file wait for input?") from None
            raise
        self.disk = session.disk
        return session

    async def _use(self, session: Session) -> None:
        why: Unreachable = Lost("the connection closed")
        self._settle(session)
        try:
            await session.listen()
        except Unreachable as error:
            why = error
        except (EOFError, ValueError):
            pass
        finally:
            if self._state is session:
                self._settle(None if isinstance(why, Lost) else why)
            await session.close(why)
