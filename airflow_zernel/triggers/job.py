"""Follow a job while its task is deferred. A trigger may stop a job, but only a worker starts one."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.errors import BadSpec, Refused, Superseded, ZernelError
from airflow_zernel.core.identity import Attempt
from airflow_zernel.core.job import Job
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.pace import Gate, rest_after
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.tasks import see_through
from airflow_zernel.runtime import identity
from airflow_zernel.runtime.connections import targets
from airflow_zernel.runtime.tab.board import Board
from airflow_zernel.triggers import logpipe
from airflow_zernel.triggers.base import OnceTrigger
from airflow_zernel.triggers.logfile import LogFile

STATE_PATIENCE = 60.0
RECHECK_SECONDS = 2.0
# Between one trigger's questions about its task, and between those of any two, which hold up all logs.
STATE_INTERVAL, STATE_SPACING = 10.0, 0.5
# How long a stop waits for a target that cannot be reached, before it is left to the deadline and to `gc`.
STOP_PATIENCE = 3600.0

_asking = Gate(1)


class ZernelJobTrigger(OnceTrigger):
    """Fires when the job needs a worker. The event says no more than that: the record has the rest."""

    def __init__(self, slot: str, target: dict[str, Any], owner: dict[str, Any], version: int = 1) -> None:
        super().__init__()
        self.slot, self.target, self.owner, self.version = slot, target, owner, version
        self._opening: asyncio.Task[Job] | None = None
        self._backend: Backend | None = None
        self._log_file: LogFile | None = None
        self._is_shutdown = False

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            async for event in super().run():
                yield event
        except asyncio.CancelledError as error:
            # From Airflow 3.3, only a shutdown cancels with no message. `on_kill` is meant to say the same, but is
            # skipped if the cancellation is repeated at the wrong moment.
            self._is_shutdown = hasattr(BaseTrigger, "on_kill") and not error.args
            raise

    async def _wait_for_event(self) -> dict[str, Any]:
        event, is_last = {}, True
        self._log_file = LogFile(self)
        try:
            # Shielded, since a task that is stopped this early still needs its job to be found.
            self._opening = asyncio.create_task(self._open())
            job = await asyncio.shield(self._opening)
            await self._follow(job)
            is_last = job.record.verdict is not None
        except Superseded:
            pass
        except (BadSpec, Refused) as error:
            event["error"] = (
                f"The triggerer on {socket.gethostname()} cannot follow job {self.slot}: {error}\nA triggerer needs "
                "the same files and access as the worker. Give it those, put the credentials in the connection "
                "itself, or set deferrable=False."
            )
        except Exception as error:
            self.log.exception("The trigger failed.")
            event["error"] = f"The triggerer on {socket.gethostname()} failed while following {self.slot}: {error!r}"
        if not is_last:
            await self._log_file.set_aside()
        return event

    async def cleanup(self) -> None:
        """Runs on every exit, and unlike `on_kill` has no time limit."""
        await see_through(self._leave())

    async def _open(self) -> Job:
        self._backend = await targets.abackend_for(self.target)
        return await Job.open(self._backend, self.slot, Attempt(**self.owner), self.log)

    async def _follow(self, job: Job) -> None:
        """Until a worker is needed, or for ever if the task turns out to be over.

        Airflow cancels a cleared task's trigger only when it schedules the task again, which in a paused DAG may be
        never, so we ask now and then. A trigger that fired in that state would only be started anew.
        """
        if not (job.record.verdict and await self._is_over(job.record)):
            racers = [asyncio.create_task(_monitor(job).follow()), asyncio.create_task(self._until_over(job))]
            try:
                await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for racer in racers:
                    racer.cancel()
                await see_through(asyncio.wait(racers))
            if not racers[0].cancelled():
                return racers[0].result()
        await _stop(job, "over")
        return await asyncio.Future()

    async def _until_over(self, job: Job) -> None:
        while True:
            await asyncio.sleep(STATE_INTERVAL)
            async with _asking.passage():
                began = time.monotonic()
                if await self._is_over(job.record):
                    return
                await asyncio.sleep(rest_after(time.monotonic() - began, STATE_SPACING))

    async def _is_over(self, record: Record) -> bool:
        with contextlib.suppress(Refused):
            return await self._task_state(record) in identity.OVER
        return False

    async def _leave(self) -> None:
        try:
            if self._opening and not self._fired and not self._is_shutdown:
                await asyncio.wait_for(self._stop_if_unwanted(self._opening), STOP_PATIENCE)
        except Superseded:
            pass
        except (ZernelError, asyncio.TimeoutError) as error:
            self.log.warning("Job %s may still be running. Check with `airflow-zernel list`. %s", self.slot, error)
        finally:
            if self._opening:
                self._opening.cancel()
            if self._backend:
                await self._backend.close()
            if self._log_file:
                await self._log_file.settle()

    async def _stop_if_unwanted(self, opening: asyncio.Task[Job]) -> None:
        job = await opening
        while True:
            await job.ask(job.reload)
            before = job.record
            state = await self._task_state(before)
            await job.ask(job.reload)
            live = before.started and not job.record.verdict and job.record.name == before.name
            if not (live and state == "running"):
                break
            # After a quick clear the next try is running already, but it may fail before it gets to this job.
            await asyncio.sleep(RECHECK_SECONDS)
        # A task is also on its way to a worker after a trigger has fired, but the record then shows why.
        if state in identity.OVER or (live and state in ("scheduled", "queued")):
            await _stop(job, state or "cleared or deleted")

    async def _task_state(self, record: Record) -> str | None:
        """With no answer, the job lives."""
        try:
            # Shielded, since before Airflow 3.3 an abandoned answer would be handed to the next question.
            return await asyncio.wait_for(asyncio.shield(identity.atask_state(record.task)), STATE_PATIENCE)
        except Exception as error:
            raise Refused(f"Airflow did not give the task's state: {error!r}") from None


def _monitor(job: Job) -> Monitor:
    return Monitor(job, targets.storage, Board(job.record.task, job.record.owner, job.log), logpipe.room)


async def _stop(job: Job, state: str) -> None:
    if not job.record.verdict:
        job.log.info(f"Stopping job {job.record.name}, since its task is now {state}.")
    await _monitor(job).halt(Diagnosis(cause="cancelled", message="The task was stopped in Airflow."))
    await job.clean_up()
