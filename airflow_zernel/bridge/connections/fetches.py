"""Fetches connections for triggers. A triggerer that has just started gets hundreds of them at once."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from concurrent import futures
from typing import Generic, TypeVar

from asgiref.sync import sync_to_async

from airflow_zernel.core.errors import Refused
from airflow_zernel.core.pace import Gate

T = TypeVar("T")

# A fetch holds one of the event loop's few threads, which Airflow needs to pass on any trigger's event.
_turns = Gate(3)


async def in_turn(work: Callable[[float], T]) -> T:
    """Run `work` in a thread, and tell it when it was asked for."""
    asked_at = time.monotonic()

    def run() -> T:
        try:
            return work(asked_at)
        except (asyncio.CancelledError, futures.CancelledError):  # The trigger would take it for an order to stop.
            raise Refused("Airflow cancelled a request for a connection.") from None

    async with _turns.passage():
        # Before Airflow 3.3, only a thread that asgiref has started can safely ask a triggerer for a connection.
        return await sync_to_async(run, thread_sensitive=False)()


class SharedFetch(Generic[T]):
    """A fetch that serves everyone who asked before it began, so that no answer is older than its request."""

    def __init__(self, fetch: Callable[..., T]) -> None:
        self._fetch = fetch
        self._locks: dict[Hashable, threading.Lock] = {}
        self._latest: dict[Hashable, tuple[float, T]] = {}

    def __call__(self, *arguments: Hashable, asked_at: float | None) -> T:
        if asked_at is None:
            return self._fetch(*arguments)
        with self._locks.setdefault(arguments, threading.Lock()):
            latest = self._latest.get(arguments)
            if not latest or latest[0] <= asked_at:
                latest = self._latest[arguments] = time.monotonic(), self._fetch(*arguments)
            return latest[1]
