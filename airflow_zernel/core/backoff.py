"""The one back-off that every retry on Airflow's side uses."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from airflow_zernel.core.errors import Unreachable
from airflow_zernel.core.log import Log

T = TypeVar("T")


class Backoff:
    """Pauses that double up to `longest` seconds. Each is cut short at random, so that jobs do not retry together."""

    def __init__(self, first: float = 0.25, longest: float = 5.0) -> None:
        self._first, self._longest, self._next = first, longest, first

    def next_pause(self) -> float:
        pause, self._next = self._next, min(2 * self._next, self._longest)
        return pause * random.uniform(0.5, 1)

    async def sleep(self) -> None:
        await asyncio.sleep(self.next_pause())

    def reset(self) -> None:
        self._next = self._first


async def retry_until_reachable(call: Callable[[], Awaitable[T]], log: Log, timeout: float) -> T:
    """Call again until the target answers, and log once what is waited for. After `timeout`, raise the last error."""
    give_up_at, backoff, has_logged = time.monotonic() + timeout, Backoff(), False
    while True:
        try:
            return await call()
        except Unreachable as error:
            if time.monotonic() >= give_up_at:
                raise
            if not has_logged:
                log.info(f"Waiting: {error}")
            has_logged = True
        await backoff.sleep()
