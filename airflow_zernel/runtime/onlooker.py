"""See how a job stands without owning it. Nothing here writes, so any number of sensors can look at one job."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass

from airflow_zernel.core import accounts
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.decide import decide
from airflow_zernel.core.diagnosis.rules import diagnose, is_troubled
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.job import patiently
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.tasks import cancel_all

TICK = 1.0
TICKS_PER_READ = 10
# A node that is up and has given no status by now may have no agent to give one.
TICKS_FOR_A_STATUS = 5
ENDS = ("succeeded", "failed", "cancelled")


@dataclass(frozen=True)
class Sighting:
    state: str
    books: Record  # as it would stand if the job ended now
    waiting: str | None = None
    has_saved: bool = True  # if not, its checkpoint is only the one that it resumed from

    @property
    def diagnosis(self) -> Diagnosis | None:
        return self.books.verdict.diagnosis if self.books.verdict else None


async def find(backend: Backend, job: str, log: Log, patience: float | None = None) -> Record:
    if record := await patiently(lambda: backend.records.read(job), log, patience):
        return record
    raise BadSpec(f"job: there is no job {job!r} on this target. Give the target of the task that returned it.")


async def sightings(backend: Backend, job: str, log: Log) -> AsyncGenerator[Sighting, None]:
    """About one a second, across restarts, for ever."""
    while True:
        record = await find(backend, job, log)
        if record.verdict or not record.started:
            yield Sighting(record.state, record)
            await asyncio.sleep(TICK * TICKS_PER_READ / 2)
            continue
        async with contextlib.aclosing(_present_snapshots(backend, record)) as snapshots:
            ticks = itertools.count(1)
            async for snapshot in snapshots:
                # What looks like a failure may be the doing of whoever has restarted or cleaned up the job.
                if next(ticks) % TICKS_PER_READ == 0 or is_troubled(snapshot):
                    watched, record = record, await find(backend, job, log)
                    if record.verdict or record.name != watched.name:
                        break
                yield _judge(record, snapshot, time.time())


async def _present_snapshots(backend: Backend, record: Record) -> AsyncGenerator[Snapshot, None]:
    """A pod's statuses come with its log, so a new watch races through the job's past. That part is left out."""
    newest: Snapshot | None = None

    async def read() -> None:
        nonlocal newest
        async with contextlib.aclosing(backend.watch(record)) as facts:
            async for fact in facts:
                newest = fact if isinstance(fact, Snapshot) else newest
                await asyncio.sleep(0)

    reader, age = asyncio.create_task(read()), None
    try:
        for tick in itertools.count():
            began = time.monotonic()
            if (await asyncio.wait([reader], timeout=TICK))[0]:
                reader.result()
            if newest:
                before, age = age, newest.longest("age")
                is_whole = tick >= TICKS_FOR_A_STATUS or all(n.status for n in newest.nodes if n.presence == "up")
                if is_whole and before is not None and age - before <= time.monotonic() - began + 2 * TICK:
                    yield newest
    finally:
        await cancel_all([reader])


def _judge(record: Record, snapshot: Snapshot, now: float) -> Sighting:
    has_saved = snapshot.saved is not None or bool(record.restarts)
    if not record.spec.wait_for_completion:  # no task follows it, so its record will never tell
        decided = decide(record, snapshot, now).record
        if decided.verdict:
            return Sighting(decided.state, decided, has_saved=has_saved)
        is_busy = any(node.presence == "up" and node.state in ("running", "stopping") for node in snapshot.nodes)
        if is_troubled(snapshot) and not is_busy and not snapshot.says("succeeded"):
            reason = record.stop.diagnosis if record.stop else diagnose(record, snapshot)
            ended = accounts.close(decided, snapshot, now, reason)
            return Sighting(ended.state, ended, has_saved=has_saved)
    record = accounts.advance(record, snapshot, now)
    state = "stopping" if is_troubled(snapshot) and not snapshot.says("succeeded") else record.state
    return Sighting(state, accounts.close(record, snapshot, now, None), snapshot.waiting, has_saved)
