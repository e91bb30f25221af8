"""Carry a job's output to the task's log: each line at most once, at a pace that other jobs can live with."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from airflow_zernel.core.facts import Lines
from airflow_zernel.core.log import Log
from airflow_zernel.core.pace import Pace
from airflow_zernel.core.record import Mark, Record

# For all jobs of a process. A triggerer can pass on about twice as much, and then has time for nothing else.
CHARACTERS_PER_SECOND = 400_000
ENTRIES_PER_SECOND = 1000
ENTRY_CHARACTERS = 4096
# Past this much unlogged output, the noisiest node loses the lines between its beginning and its newest.
BACKLOG_CHARACTERS, BEGINNING_CHARACTERS = 8_000_000, 3_500_000
# Only so many jobs of a process may hold that much at once. The others hold a quarter, all of it the newest.
MAX_LARGE_BACKLOGS = 8
# Of all nodes together: what is still logged of a backlog that there is no time for.
LAST_LINES = 200
MAX_NOTES = 100

# Returns when one entry can be logged without blocking.
Room = Callable[[], Awaitable[None]]

_pace = Pace()
_large_backlogs: weakref.WeakSet[Relay] = weakref.WeakSet()


async def ample_room() -> None:
    """For a process that follows one job, and so can afford to block."""


@dataclass
class _Stream:
    logged: Mark
    received: int
    backlog: deque[Lines] = field(default_factory=deque)
    size: int = 0
    beginning: int = 0  # how many batches at the front of the backlog
    unnumbered_left_out: int = 0


class Relay:
    """Logs one generation's output, and our own notes about it. Adding never waits: `run` does the logging."""

    def __init__(self, record: Record, log: Log, room: Room = ample_room) -> None:
        self._spec, self._log, self._room = record.spec, log, room
        self._streams = {name: _Stream(mark, mark.lines) for name, mark in record.cursor.items()}
        self._size, self._added, self._is_hurried = 0, 0, False
        self._notes: deque[str] = deque(maxlen=MAX_NOTES)
        self._cut_off: set[int] = set()
        self._busy, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()

    @property
    def cursor(self) -> dict[str, Mark]:
        """Every line before it has been logged, or counted in the log."""
        return {name: stream.logged for name, stream in self._streams.items()}

    def add(self, batch: Lines) -> None:
        if batch.stream not in self._streams:
            self._streams[batch.stream] = _Stream(Mark(), 0)
        stream = self._streams[batch.stream]
        if batch.first is not None:
            end = batch.first + len(batch.lines)
            if end <= stream.received:
                if end == stream.logged.lines and not (batch.lines or stream.backlog):
                    stream.logged = Mark(lines=end, position=batch.position)  # or a new watcher would read it again
                return
            batch, stream.received = batch.without(max(stream.received - batch.first, 0)), end
        stream.backlog.append(batch)
        stream.beginning += self._added < BEGINNING_CHARACTERS
        self._added += (size := _size(batch))
        self._resize(stream, size)
        while self._is_overfull():
            noisiest = max(self._streams.values(), key=lambda stream: stream.size)
            if len(noisiest.backlog) == 1:
                break
            noisiest.beginning = min(noisiest.beginning, len(noisiest.backlog) - 2) if self in _large_backlogs else 0
            self._drop(noisiest)
        self._wake()

    def note(self, text: str) -> None:
        """Log a sentence of our own, ahead of any backlog."""
        self._notes.append(text)
        self._wake()

    def note_cut_off(self, nodes: list[int]) -> None:
        """Say once that these nodes gave no last report, so that nobody can count what is missing of their output."""
        if new := [node for node in nodes if node not in self._cut_off and self._is_shown(node)]:
            self._cut_off.update(new)
            self.note(f"No last report came from node {', '.join(map(str, new))}. Its last lines may be missing.")

    async def flush(self, timeout: float, *, hurry: bool = False) -> None:
        """Wait until all is logged. After `timeout`, log the last lines at once, and count the others.

        With `hurry`, this job no longer takes turns with others.
        """
        self._is_hurried |= hurry
        if not self._idle.is_set():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._idle.wait(), timeout)
        while self._notes:
            self._log.info(self._notes.popleft())
        for stream in self._streams.values():
            self._keep_last(stream, max(LAST_LINES // len(self._streams), 1))
            while stream.backlog:
                self._log_entry(stream)

    async def run(self) -> None:
        try:
            while await self._busy.wait():
                while self._notes or any(stream.backlog for stream in self._streams.values()):
                    await self._log_round()
                _large_backlogs.discard(self)
                self._busy.clear()
                self._idle.set()
        finally:
            _large_backlogs.discard(self)
            self._idle.set()

    async def _log_round(self) -> None:
        """Log the notes, and one entry of each stream that has a backlog."""
        while self._notes:
            await self._room()
            if self._notes:
                self._log.info(self._notes.popleft())
        for stream in [stream for stream in self._streams.values() if stream.backlog]:
            await self._room()
            seconds = 1 / ENTRIES_PER_SECOND + self._log_entry(stream) / CHARACTERS_PER_SECOND
            await (asyncio.sleep(0) if self._is_hurried else _pace.wait_turn(seconds))

    def _wake(self) -> None:
        self._idle.clear()
        self._busy.set()

    def _is_overfull(self) -> bool:
        if self._size <= BACKLOG_CHARACTERS // 4:
            return False
        if len(_large_backlogs) < MAX_LARGE_BACKLOGS:
            _large_backlogs.add(self)
        return self._size > BACKLOG_CHARACTERS or self not in _large_backlogs

    def _is_shown(self, node: int) -> bool:
        return self._spec.log_nodes is None or node in self._spec.log_nodes

    def _keep_last(self, stream: _Stream, lines: int) -> None:
        excess = sum(len(batch.lines) for batch in stream.backlog) - lines
        stream.beginning = 0
        while excess > 0:
            batch = self._drop(stream)
            if (excess := excess - len(batch.lines)) < 0:
                stream.backlog.appendleft(batch.without(len(batch.lines) + excess))
                stream.unnumbered_left_out += excess if batch.first is None else 0
                self._resize(stream, _size(stream.backlog[0]))

    def _drop(self, stream: _Stream) -> Lines:
        """Leave out the oldest batch after the beginning."""
        dropped = stream.backlog[stream.beginning]
        del stream.backlog[stream.beginning]
        stream.unnumbered_left_out += len(dropped.lines) if dropped.first is None else 0
        self._resize(stream, -_size(dropped))
        return dropped

    def _log_entry(self, stream: _Stream) -> int:
        """Log some of a stream's backlog as one entry, and return its length."""
        entry: list[str] = []
        length = 0
        while stream.backlog and length < ENTRY_CHARACTERS:
            batch = stream.backlog.popleft()
            shown = self._is_shown(batch.node)
            first = stream.logged.lines if batch.first is None else batch.first
            missing = first - stream.logged.lines
            if not stream.beginning:
                missing, stream.unnumbered_left_out = missing + stream.unnumbered_left_out, 0
            if missing and shown:
                entry.append(f"[node {batch.node}] ... {missing} lines left out of the live log. {self._hint()}")
            taken = 0 if shown else len(batch.lines)
            while taken < len(batch.lines) and length < ENTRY_CHARACTERS:
                entry.append(f"[{batch.tag}] {batch.lines[taken]}")
                length, taken = length + len(entry[-1]), taken + 1
            self._resize(stream, -_size(batch))
            if taken < len(batch.lines):
                stream.backlog.appendleft(batch.without(taken))
                self._resize(stream, _size(stream.backlog[0]))
            elif stream.beginning:
                stream.beginning -= 1
            stream.logged = Mark(lines=first + (0 if batch.first is None else taken), position=batch.position)
        if entry:
            self._log.info("\n".join(entry))
        return length

    def _resize(self, stream: _Stream, change: int) -> None:
        stream.size += change
        self._size += change

    def _hint(self) -> str:
        return f"The whole log is in {self._spec.log_dir}." if self._spec.log_dir else "Set log_dir to keep them all."


def _size(batch: Lines) -> int:
    """As it will be logged, tags and all."""
    return sum(map(len, batch.lines)) + (len(batch.tag) + 4) * (len(batch.lines) or 1)
