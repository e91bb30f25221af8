"""Stores how far a watcher has logged a generation, so that the next one neither repeats nor misses a line."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

from airflow_zernel.core.errors import Unreachable, ZernelError
from airflow_zernel.core.job import Job
from airflow_zernel.core.output.archive import Archive
from airflow_zernel.core.output.relay import Relay
from airflow_zernel.core.output.transcribing import MAX_PACKED_IN_RECORD, Transcriber
from airflow_zernel.core.record import Record

# A watcher that dies repeats the lines that it logged since it last saved its cursor,
CURSOR_INTERVAL = 8.0
# and, where no line was printed, only reads some statuses again.
QUIET_CURSOR_INTERVAL = 300.0
LAST_SAVE_TIMEOUT = 8.0  # a triggerer that is shutting down has ten seconds
# For each of the two places that hold a transcript, once the generation's end is recorded.
LAST_TRANSCRIPT_TIMEOUT = 60.0


class Cursor:
    """One watcher's cursor in one generation.

    Where the job's log is a `Transcriber`, the cursor is stored only together with a transcript that reaches as far.
    """

    def __init__(self, job: Job, relay: Relay, archive: Archive | None) -> None:
        self._job, self._watched, self._relay, self._archive = job, job.record, relay, archive
        self._saved_at = time.monotonic()
        self._transcriber = job.log if isinstance(job.log, Transcriber) else None
        if self._transcriber:
            self._transcriber.take_up(job.record.transcript)

    def is_current(self, record: Record) -> bool:
        """Whether this watcher can go on. If not, it has to begin again from the record."""
        if self._transcriber and not self._transcriber.continues(record.transcript):
            return False
        watched = self._watched
        return not record.verdict and (record.generation, record.hosts) == (watched.generation, watched.hosts)

    async def run(self, on_change: Callable[[], None]) -> None:
        """Do the work in the background. `on_change` is called when a cursor that was held back can be stored."""
        await (self._transcriber.run(on_change) if self._transcriber else asyncio.Future())

    def add_if_due(self, record: Record) -> Record:
        since = time.monotonic() - self._saved_at
        if record != self._job.record or since >= QUIET_CURSOR_INTERVAL:
            return self._add(record)
        if since >= CURSOR_INTERVAL and (moved := self._add(record)).lines_logged != record.lines_logged:
            return moved
        return record

    async def add_transcript(self, record: Record, timeout: float) -> Record:
        """For the record that ends the generation, after which nobody reads its output again."""
        if self._transcriber:
            await self._transcriber.flush(timeout)
        return self._with_transcript(record)

    async def store(self, record: Record) -> bool:
        self._saved_at, is_stored = time.monotonic(), await self._job.store(record)
        if self._transcriber:
            self._transcriber.note_stored(self._job.record.transcript)
        return is_stored

    async def save(self) -> None:
        """Store the cursor of a watcher that is leaving."""
        with contextlib.suppress(ZernelError, asyncio.TimeoutError):
            await asyncio.wait_for(self._job.update(self._add_last), LAST_SAVE_TIMEOUT)

    async def save_transcript(self) -> None:
        """Store what was logged last, before a worker takes over."""
        if self._transcriber:
            await self._transcriber.flush(LAST_TRANSCRIPT_TIMEOUT)
            with contextlib.suppress(Unreachable, asyncio.TimeoutError):
                await asyncio.wait_for(self._job.update(self._add_last), LAST_TRANSCRIPT_TIMEOUT)
                self._transcriber.note_stored(self._job.record.transcript)
                await asyncio.wait_for(self._transcriber.delete_unused(), LAST_TRANSCRIPT_TIMEOUT)

    def _add_last(self, record: Record) -> Record:
        return self._add(record) if self.is_current(record) else self._with_transcript(record)

    def _add(self, record: Record) -> Record:
        own = self._archive.hold_back(self._relay.cursor) if self._archive else self._relay.cursor
        if self._transcriber:
            transcript = self._transcriber.transcript
            fits = transcript == transcript.within(MAX_PACKED_IN_RECORD)
            return record.replace(cursor=own, transcript=transcript) if fits else record
        # A watcher that was frozen, and replaced meanwhile, must not set the cursor back.
        ahead = {name: mark for name, mark in own.items() if mark.lines >= record.cursor.get(name, mark).lines}
        return record.replace(cursor={**record.cursor, **ahead})

    def _with_transcript(self, record: Record) -> Record:
        if self._transcriber and self._transcriber.continues(record.transcript):
            return record.replace(transcript=self._transcriber.transcript.within(MAX_PACKED_IN_RECORD))
        return record
