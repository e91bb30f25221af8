"""The background tasks that read a generation's logs, and the queue from them to the watch."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable, Iterator
from typing import Any

from airflow_zernel.backends.kubernetes.common.wakeup import Wakeup
from airflow_zernel.core.facts import Lines
from airflow_zernel.core.tasks import cancel_all

# Each container's log has an entry in the record's cursor, and the record has to fit a ConfigMap.
MAX_STREAMS = 3000


class LogTasks:
    """Runs the tasks, and holds them back while the watch's consumer is busy. `take` raises the error of any of them.

    A task changes its tracker's state only after `put` has returned, so no snapshot gets ahead of its lines.
    """

    def __init__(self, wakeup: Wakeup, known_streams: Iterable[str]) -> None:
        self._wakeup, self._streams = wakeup, set(known_streams)
        self._queue: asyncio.Queue[list[Lines]] = asyncio.Queue(2)
        self._tasks: set[asyncio.Task[None]] = set()
        self._cancelled: set[asyncio.Task[None]] = set()
        self._error: BaseException | None = None
        self.has_refused = False  # Some log is not followed, because of MAX_STREAMS.

    def admit(self, stream: str) -> bool:
        """Return whether the cursor has room for this stream, and keep that room for it."""
        if len(self._streams) < MAX_STREAMS:
            self._streams.add(stream)
        self.has_refused |= stream not in self._streams
        return stream in self._streams

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_done)
        return task

    def cancel(self, task: asyncio.Task[None]) -> None:
        if task.cancel():
            self._cancelled.add(task)

    async def put(self, *lines: Lines) -> None:
        await self._queue.put(list(lines))
        self._wakeup.wake()

    def take(self) -> Iterator[Lines]:
        """Yield the lines that are waiting now."""
        for _ in range(self._queue.qsize()):
            yield from self._queue.get_nowait()
        if self._error:
            raise self._error

    async def close(self) -> None:
        self._cancelled |= self._tasks
        await cancel_all(list(self._tasks))

    def _on_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            self._error = self._error or task.exception()
        elif task not in self._cancelled:
            self._error = self._error or RuntimeError("The task that reads a pod's log was cancelled unexpectedly.")
        self._tasks.discard(task)
        self._cancelled.discard(task)
        self._wakeup.changed()
