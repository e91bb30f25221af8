"""Fetch connections for triggers, of which a triggerer that has just started gets hundreds at once."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from asgiref.sync import sync_to_async

from airflow_zernel.core.pace import Gate

T = TypeVar("T")

# A fetch holds one of the event loop's few threads, which Airflow needs to pass on any trigger's event.
_turns = Gate(3)


async def in_turn(work: Callable[[float], T]) -> T:
    """Run `work` in a thread, and tell it when it was asked for."""
    asked_at = time.monotonic()
    async with _turns.passage():
        # Before Airflow 3.3, only a thread of asgiref's making can safely ask a triggerer for a connection.
        return await sync_to_async(work, thread_sensitive=False)(asked_at)


class SharedFetch(Generic[T]):
    """One fetch serves all who had asked before it began, so nobody gets an answer older than their question."""

    def __init__(self, fetch: Callable[..., T]) -> None:
        self._fetch = fetch
        self._locks: dict[Hashable, threading.Lock] = {}
        self._latest: dict[Hashable, tuple[float, T]] = {}

    def __call__(self, *question: Hashable, asked_at: float | None) -> T:
        if asked_at is None:
            return self._fetch(*question)
        with self._locks.setdefault(question, threading.Lock()):
            latest = self._latest.get(question)
            if not latest or latest[0] <= asked_at:
                latest = self._latest[question] = time.monotonic(), self._fetch(*question)
            return latest[1]
