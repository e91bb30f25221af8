"""Follow a job while its task is deferred. A trigger may stop a job, but only a worker starts one."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.errors import BadSpec, Refused, Superseded, ZernelError
from airflow_zernel.core.identity import Attempt
from airflow_zernel.core.job import Job
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.runtime import identity, targets
from airflow_zernel.runtime.board import Board
from airflow_zernel.runtime.logs import say_to

STATE_PATIENCE = 60.0
RECHECK_SECONDS = 2.0
# How long a stop waits for a target that cannot be reached, before it is left to the deadline and to `gc`.
STOP_PATIENCE = 3600.0


class ZernelJobTrigger(BaseTrigger):
    """Fires when the job needs a worker. The event says no more than that: the record has the rest."""

    def __init__(self, slot: str, target: dict[str, Any], owner: dict[str, Any], version: int = 1) -> None:
        super().__init__()
        self.slot, self.target, self.owner, self.version = slot, target, owner, version
        self._opening: asyncio.Task[Job] | None = None
        self._backend: Backend | None = None
        self._fired = False
        self._killed = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        arguments = {"slot": self.slot, "target": self.target, "owner": self.owner, "version": self.version}
        return f"{type(self).__module__}.{type(self).__qualname__}", arguments

    async def run(self) -> AsyncIterator[TriggerEvent]:
        event = {}
        try:
            # Shielded, since a task that is stopped this early still needs its job to be found.
            self._opening = asyncio.create_task(self._open())
            await _monitor(await asyncio.shield(self._opening)).follow()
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
        self._fired = True
        yield TriggerEvent(event)

    async def on_kill(self) -> None:
        """From Airflow 3.3. It rules out a shutdown, but is also called when another triggerer has taken over."""
        self._killed = True

    async def cleanup(self) -> None:
        """Runs on every exit, and unlike `on_kill` has no time limit."""
        leaving = asyncio.create_task(self._leave())
        while not leaving.done():
            # Airflow cancels us again each second. At a shutdown it cancels the inner task too.
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([leaving])

    async def _open(self) -> Job:
        self._backend = await targets.abackend_for(self.target)
        return await Job.open(self._backend, self.slot, Attempt(**self.owner), say_to(self.log))

    async def _leave(self) -> None:
        try:
            if self._opening and not self._fired and (self._killed or not hasattr(BaseTrigger, "on_kill")):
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
            job.say(f"Stopping job {job.record.name}, since its task is now {state or 'cleared or deleted'}.")
            reason = Diagnosis(cause="cancelled", message="The task was stopped in Airflow.")
            await _monitor(job).halt(reason)
            await job.clean_up()

    async def _task_state(self, record: Record) -> str | None:
        """With no answer, the job lives."""
        try:
            # Shielded, since before Airflow 3.3 an abandoned answer would be handed to the next question.
            return await asyncio.wait_for(asyncio.shield(identity.atask_state(record.task)), STATE_PATIENCE)
        except Exception as error:
            raise Refused(f"Airflow did not give the task's state: {error!r}") from None


def _monitor(job: Job) -> Monitor:
    return Monitor(job, targets.storage, Board(job.record.task, job.record.owner, job.say))
