"""The one way to run a coroutine from plain code: on an event loop in a thread of its own.

Airflow times out and kills a task with signals. Here they land in a plain wait, not in the middle of a request, and
the connections stay open for the few seconds that a killed task has to stop its job. It also works where the calling
thread already runs an event loop.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from airflow_zernel.core.errors import Interrupted

T = TypeVar("T")


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run one coroutine to its end, and return its result."""
    loop = BlockingLoop()
    try:
        return loop.run(work)
    finally:
        loop.close()


class BlockingLoop:
    """An event loop that runs coroutines for plain code, one after the other, and keeps their connections open."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="zernel", daemon=True)
        self._thread.start()
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._interrupted = False

    def interrupt(self) -> None:
        """Have the current or the next `run` raise `Interrupted`. It is safe in a signal handler."""
        self._interrupted = True
        self._wakes.put(None)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the result. If the wait is cut short, the work is cancelled and unwinds before this raises."""
        task = asyncio.run_coroutine_threadsafe(self._start(work), self._loop).result()
        try:
            while not task.done():
                if self._interrupted:
                    self._interrupted = False
                    raise Interrupted("The worker was told to stop.")
                self._wakes.get()
        except BaseException:
            self._loop.call_soon_threadsafe(task.cancel)
            while not task.done():
                self._wakes.get()
            raise
        return task.result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._wakes.put(None))
        return task
