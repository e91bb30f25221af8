"""A handle on one slot's record, which rides out outages and lost races."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.decide import order_stop
from airflow_zernel.core.errors import Conflict, Superseded, Unreachable
from airflow_zernel.core.identity import Attempt
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Diagnosis, Record

T = TypeVar("T")
LONGEST_PAUSE = 5.0


async def patiently(call: Callable[[], Awaitable[T]], log: Log, patience: float | None = None) -> T:
    """Ask until the target answers, or for `patience` seconds, and say once what is being waited for."""
    began, pause, said = time.monotonic(), 0.25, False
    while True:
        try:
            return await call()
        except Unreachable as error:
            if patience is not None and time.monotonic() - began >= patience:
                raise
            if not said:
                log.info(f"Waiting: {error}")
        await asyncio.sleep(pause)
        pause, said = min(pause * 2, LONGEST_PAUSE), True


class Job:
    """It acts only while the record belongs to the attempt, and is of the job, that it was opened for."""

    def __init__(self, backend: Backend, record: Record, log: Log) -> None:
        self.backend, self.record, self.log = backend, record, log

    @classmethod
    async def open(cls, backend: Backend, slot: str, owner: Attempt, log: Log) -> Job:
        record = await patiently(lambda: backend.records.read(slot), log)
        if record is None or record.owner != owner:
            raise _superseded(slot, record)
        return cls(backend, record, log)

    @property
    def needs_cleaning(self) -> bool:
        cleanup, state = self.record.spec.cleanup, self.record.state
        return not self.record.removed and (cleanup == "always" or (cleanup == "on_success" and state == "succeeded"))

    async def ask(self, call: Callable[[], Awaitable[T]]) -> T:
        return await patiently(call, self.log)

    async def reload(self) -> None:
        record, mine = await self.backend.records.read(self.record.slot), self.record
        if record is None or (record.owner, record.first_generation) != (mine.owner, mine.first_generation):
            raise _superseded(mine.slot, record)
        self.record = record

    async def store(self, record: Record) -> bool:
        """Write once. If someone else wrote first, take up their record and return False."""
        try:
            self.record = await self.backend.records.write(record)
        except Conflict:
            await self.reload()
            return False
        return True

    async def update(self, change: Callable[[Record], Record]) -> None:
        while (changed := change(self.record)) != self.record and not await self.ask(lambda: self.store(changed)):
            pass

    async def order_stop(self, reason: Diagnosis) -> None:
        """Record the reason, then tell the target. From there on the stop finishes without us."""
        await self.update(lambda record: order_stop(record, reason, time.time()))
        if self.record.hosts is not None and not self.record.verdict:
            with contextlib.suppress(Unreachable):  # whoever follows the job to its end asks again
                await self.backend.stop(self.record)

    async def clean_up(self) -> None:
        """Remove what a finished job left, as far as `cleanup` allows. The record stays, with its verdict."""
        if self.needs_cleaning:
            await self.remove()
        else:
            await self.sweep()

    async def sweep(self) -> None:
        """A controller's verdict can leave pods running, such as parameter servers. An agent's cannot."""
        if self.record.verdict and self.record.spec.manifest and not self.record.removed:
            await self.ask(lambda: self.backend.stop(self.record))

    async def remove(self) -> None:
        if self.record.verdict and not self.record.removed:
            await self.ask(lambda: self.backend.remove(self.record))
            await self.update(lambda record: record.replace(removed=True))


def _superseded(slot: str, record: Record | None) -> Superseded:
    if record is None:
        return Superseded(f"The record of job {slot} is gone: someone deleted it.")
    return Superseded(f"Job {slot} now belongs to another attempt (try {record.owner.try_number}).")
