"""Run a worker's coroutines on one event loop beside the main thread.

Airflow times out and kills a task with signals. Here they land in a plain wait, not in the middle of a request, and
the connections stay open for the few seconds that a killed task has to stop its job.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Interrupted(Exception):
    """The worker was told to stop. That alone does not say what should become of the job."""


class WorkerLoop:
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

    def run(self, work: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
        """If the wait is cut short, the work has been cancelled, and has unwound, by the time this raises."""
        task = asyncio.run_coroutine_threadsafe(self._start(work, timeout), self._loop).result()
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

    async def _start(self, work: Coroutine[Any, Any, T], timeout: float | None) -> asyncio.Task[T]:
        task = asyncio.create_task(work if timeout is None else asyncio.wait_for(work, timeout))
        task.add_done_callback(lambda _: self._wakes.put(None))
        return task
