"""Connections and watches that every job in an event loop shares."""

from __future__ import annotations

import asyncio
import contextvars
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, Protocol, TypeVar

T = TypeVar("T")


class Closable(Protocol):
    """Something that holds a connection."""

    async def close(self) -> None: ...


C = TypeVar("C", bound=Closable)


def spawn(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that belongs to no job. In its starter's context, its logs would land in that job's file."""
    return contextvars.Context().run(asyncio.create_task, work)


class Shared(Generic[C]):
    """One object for each key and event loop, made for its first user and closed by its last."""

    def __init__(self) -> None:
        self._objects: dict[Hashable, C] = {}
        self._users: Counter[Hashable] = Counter()

    def acquire(self, key: Hashable, make: Callable[[], C]) -> C:
        key = asyncio.get_running_loop(), key
        if key not in self._objects:
            self._objects[key] = make()
        self._users[key] += 1
        return self._objects[key]

    async def release(self, key: Hashable) -> None:
        key = asyncio.get_running_loop(), key
        self._users[key] -= 1
        if not self._users[key]:
            del self._users[key]
            await self._objects.pop(key).close()
