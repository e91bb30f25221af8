"""Write to a disk or a pipe that may hang, without making the caller hang."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import TYPE_CHECKING

from airflow_zernel.agent import threads

if TYPE_CHECKING:
    from collections.abc import Callable

MAX_QUEUED_BYTES = 16 * 2**20
BATCH_BYTES = 256 * 1024
HUNG_AFTER = 2.0  # seconds in one write


class BackgroundWriter:
    """A bounded queue of bytes, and a thread that passes them to `write`."""

    def __init__(self, name: str, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._batch = b""  # what is being written now
        self._size = 0  # of the queue and the batch
        self._moved_at = time.monotonic()
        self._thread = threads.start(name, self._run)

    def put(self, data: bytes, *, force: bool = False) -> bool:
        """Queue the data, or return False if the queue is full. It never waits."""
        with self._changed:
            if self._size >= MAX_QUEUED_BYTES and not force:
                return False
            if not self._size:
                self._moved_at = time.monotonic()
            self._queue.append(data)
            self._size += len(data)
            self._changed.notify_all()
            return True

    def replace(self, data: bytes) -> None:
        """Queue the data in place of all that is still waiting."""
        with self._changed:
            self._size -= sum(map(len, self._queue))
            self._queue.clear()
            self.put(data, force=True)

    def wait_for_room(self) -> None:
        """A slow destination slows the caller down, so that nothing is lost. A hung one does not."""
        self._wait_for_size(2 * BATCH_BYTES, HUNG_AFTER)

    def flush(self, hung_after: float = HUNG_AFTER) -> bool:
        """Wait until all is written. Return False if one write takes `hung_after` seconds."""
        return self._wait_for_size(0, hung_after)

    def unwritten_lines(self) -> int:
        with self._changed:
            return sum(data.count(b"\n") for data in (self._batch, *self._queue))

    def _wait_for_size(self, size: int, hung_after: float) -> bool:
        with self._changed:
            while self._size > size:
                left = self._moved_at + hung_after - time.monotonic()
                if left <= 0 or not self._thread.is_alive():
                    return False
                self._changed.wait(min(left, 1))
            return True

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                parts, size = [], 0
                while self._queue and size < BATCH_BYTES:
                    parts.append(self._queue.popleft())
                    size += len(parts[-1])
                self._batch = b"".join(parts)
            self._write(self._batch)
            with self._changed:
                self._batch, self._size, self._moved_at = b"", self._size - size, time.monotonic()
                self._changed.notify_all()
