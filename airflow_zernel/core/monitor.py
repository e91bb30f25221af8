"""Follow a job until a worker is needed. Triggers, blocking tasks and the command all end a job through here."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.decide import Decision, decide
from airflow_zernel.core.errors import Unreachable, ZernelError
from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.job import Job
from airflow_zernel.core.output.archive import Archive, Storage
from airflow_zernel.core.output.relay import Relay, Room, ample_room
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.tasks import cancel_all, see_through

# A watcher that dies repeats what it logged since it last saved its cursor.
CURSOR_INTERVAL = 8.0
PARTING_PATIENCE = 8.0  # a triggerer that is shutting down has ten seconds
TICK, QUIET_TICK = 1.0, 3.0
TICK_GRID = 0.5  # jobs that tick together share one waking of the loop, which costs more than a tick

Observer = Callable[[Record, Snapshot], Awaitable[None]]


async def glance(backend: Backend, record: Record) -> Snapshot:
    async with contextlib.aclosing(backend.watch(record)) as facts:
        async for fact in facts:
            if isinstance(fact, Snapshot):
                return fact
    raise AssertionError("a watch never ends")


class Monitor:
    def __init__(
        self, job: Job, storage: Storage | None = None, observer: Observer | None = None, room: Room = ample_room
    ) -> None:
        self._job, self._storage, self._observer, self._room = job, storage, observer, room

    async def follow(self) -> None:
        """Return when the job has its verdict, or a generation that a worker should start."""
        while not self._job.record.verdict:
            record = self._job.record
            if record.hosts is not None and not (record.started or record.stop):
                return
            if await _Watch(self._job, self._storage, self._observer, self._room).run():
                break
        await self._job.sweep()

    async def halt(self, reason: Diagnosis) -> None:
        """Stop the job for good, and wait until that is confirmed."""
        record = self._job.record
        if record.started and not (record.spec.wait_for_completion or record.stop or record.verdict):
            # Nobody follows such a job, so it may have ended long ago, and a stop would delete the evidence.
            snapshot = await glance(self._job.backend, record)
            if snapshot.says("succeeded") or all(node.presence == "ended" for node in snapshot.nodes):
                await self.follow()
        while not self._job.record.verdict:
            await self._job.order_stop(reason)
            await self.follow()


class _Watch:
    """Of one generation, as it was placed."""

    def __init__(self, job: Job, storage: Storage | None, observer: Observer | None, room: Room) -> None:
        self._job, self._observer, self._room, self._watched = job, observer, room, job.record
        self._relay = Relay(job.record, job.log, room)
        self._archive = Archive(job.record, storage, job.log) if storage and job.record.spec.log_url else None
        self._snapshot: Snapshot | None = None
        self._news = asyncio.Event()
        self._waiting: str | None = None
        self._stop_sent = False
        self._saved_at = time.monotonic()

    async def run(self) -> bool:
        """Return whether a worker is needed, rather than another watch because someone else moved the record on."""
        helpers = [asyncio.create_task(work) for work in (self._read(), self._relay.run())]
        for helper in helpers:
            helper.add_done_callback(lambda _: self._news.set())
        try:
            while self._is_current():
                await self._next_news()
                for helper in filter(asyncio.Task.done, helpers):
                    helper.result()
                try:
                    if self._snapshot and await self._act(self._snapshot):
                        return True
                except Unreachable as error:
                    await self._say_waiting(self._waiting or str(error))
            return False
        except asyncio.CancelledError:
            for helper in helpers:
                helper.cancel()
            await see_through(self._save_cursor_on_the_way_out())
            raise
        finally:
            await cancel_all(helpers)

    def _is_current(self) -> bool:
        record, watched = self._job.record, self._watched
        return not record.verdict and (record.generation, record.hosts) == (watched.generation, watched.hosts)

    async def _read(self) -> None:
        async with contextlib.aclosing(self._job.backend.watch(self._watched)) as facts:
            async for fact in facts:
                if isinstance(fact, Snapshot):
                    self._snapshot = fact
                    await self._say_waiting(fact.waiting)
                    self._news.set()
                else:
                    self._relay.add(fact)
                    if self._archive:
                        await self._archive.add(fact)
                await asyncio.sleep(0)  # a backlog must not starve the loop's other jobs

    async def _next_news(self) -> None:
        tick = QUIET_TICK if self._job.record.state == "running" else TICK
        loop = asyncio.get_running_loop()
        timer = loop.call_at(round((loop.time() + tick) / TICK_GRID) * TICK_GRID, self._news.set)
        await self._news.wait()
        timer.cancel()
        self._news.clear()

    async def _act(self, snapshot: Snapshot) -> bool:
        before = self._job.record
        decision = decide(before, snapshot, time.time())
        if decision.stop and not self._stop_sent:
            with contextlib.suppress(Unreachable):  # a lost host must not keep the job from moving on
                await self._job.backend.stop(before)
                self._stop_sent = True

        record = await self._record_to_store(decision)
        if record != before:
            self._saved_at, stored = time.monotonic(), await self._job.store(record)
            self._news.set()  # the next decision may follow from this one
            if not stored:
                return False
            await self._say_changes(before, record, decision)
        if self._archive and decision.action in ("restart", "finish") and record.spec == before.spec:
            await self._archive.discard_parts()
        if self._observer:
            await self._observer(self._job.record, snapshot)
        return decision.action != "wait"

    async def _record_to_store(self, decision: Decision) -> Record:
        record = decision.record
        if decision.action in ("restart", "finish"):
            # Once the end is recorded nobody reads this generation's output again.
            await self._relay.flush()
            if self._archive and not await self._archive.close():
                record = record.replace(spec=record.spec.replace(cleanup="never"))
        elif record != self._job.record or time.monotonic() - self._saved_at >= CURSOR_INTERVAL:
            record = self._with_cursor(record)
        return record

    def _with_cursor(self, record: Record) -> Record:
        """A watcher that was frozen, and replaced meanwhile, must not set it back."""
        own = self._archive.hold_back(self._relay.cursor) if self._archive else self._relay.cursor
        ahead = {name: mark for name, mark in own.items() if mark.lines >= record.cursor.get(name, mark).lines}
        return record.replace(cursor={**record.cursor, **ahead})

    async def _save_cursor_on_the_way_out(self) -> None:
        def change(record: Record) -> Record:
            return self._with_cursor(record) if self._is_current() else record

        with contextlib.suppress(ZernelError, asyncio.TimeoutError):
            await asyncio.wait_for(self._job.update(change), PARTING_PATIENCE)

    async def _say_waiting(self, waiting: str | None) -> None:
        said, self._waiting = self._waiting, waiting
        if waiting and waiting != said:
            await self._say(f"Waiting: {waiting}")

    async def _say_changes(self, before: Record, after: Record, decision: Decision) -> None:
        if decision.action == "restart":
            await self._say(f"Restarting all ranks (restart {len(after.restarts)}), after {decision.diagnosis}")
        elif after.state != before.state:
            await self._say(f"Job {after.name} {'has ended:' if after.verdict else 'is now'} {after.state}.")

    async def _say(self, text: str) -> None:
        await self._room()
        self._job.log.info(text)
