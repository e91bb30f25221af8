"""The trigger that follows a job while its task is deferred. It may stop a job, but only a worker starts one."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_zernel.bridge import identity, logpipe, registry, storage
from airflow_zernel.bridge.logfile import TriggerLogFile
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.backoff import Backoff
from airflow_zernel.core.errors import BadSpec, RecordLost, Refused, Superseded, Unreachable, ZernelError
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.job import OUTAGE_TIMEOUT, Job
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.pace import Gate, rest_after
from airflow_zernel.core.stopping import stop_job, stop_lost_job
from airflow_zernel.core.tasks import cancel_all, finish_despite_cancel, result_of
from airflow_zernel.core.worker import STOPPED_IN_AIRFLOW
from airflow_zernel.triggers.base import OnceTrigger
from airflow_zernel.ui.publisher import ViewPublisher

# A trigger that was cancelled asks this often for an answer, before it leaves the job running.
STATE_TRIES = 5
# Between one trigger's questions about its task, and between those of any two, which hold up all logs.
STATE_INTERVAL, STATE_SPACING = 10.0, 0.5
# A timer that is this late shows that the triggerer was frozen, and that another may have taken over meanwhile.
FREEZE_SECONDS = 5.0

_asking = Gate(1)


class NoAnswer(ZernelError):
    """Airflow did not say what state the task is in. That never ends a job."""


class ZernelJobTrigger(OnceTrigger):
    """Fires when the job needs a worker. The event says no more than that: the record has the rest."""

    def __init__(self, slot: str, target: dict[str, Any], owner: dict[str, Any], version: int = 1) -> None:
        super().__init__()
        self.slot, self.target, self.owner, self.version = slot, target, owner, version
        self._opening: asyncio.Task[Monitor] | None = None
        self._backend: Backend | None = None
        self._log_file: TriggerLogFile | None = None
        self._is_shutdown = self._was_frozen = False

    def serialize(self) -> tuple[str, dict[str, Any]]:
        keywords = {"slot": self.slot, "target": self.target, "owner": self.owner, "version": self.version}
        return "airflow_zernel.triggers.job.ZernelJobTrigger", keywords

    async def run(self) -> AsyncIterator[TriggerEvent]:
        try:
            async for event in super().run():
                yield event
        except asyncio.CancelledError as error:
            # From Airflow 3.3, only a shutdown cancels with no message. `on_kill` is meant to say the same, but is
            # skipped if the cancellation is repeated at the wrong moment.
            self._is_shutdown = hasattr(BaseTrigger, "on_kill") and not error.args
            raise

    async def cleanup(self) -> None:
        """Stop the job if its task no longer wants it. This runs on every exit, and unlike `on_kill` has no limit."""
        await finish_despite_cancel(self._leave())

    async def _wait_for_event(self) -> dict[str, Any]:
        event, is_last = {}, True
        self._log_file = TriggerLogFile(self)
        heartbeat = asyncio.create_task(self._notice_freezes())
        try:
            # It is not cancelled with us, since a task that is stopped this early still needs its job to be found.
            self._opening = asyncio.create_task(self._open())
            await asyncio.wait([self._opening])
            monitor = result_of(self._opening)
            await self._follow(monitor)
            is_last = monitor.job.record.verdict is not None
        except Superseded:
            pass
        except RecordLost:
            await self._warn_unless_stopped(self._stop_lost_job())
        except (BadSpec, Refused, Unreachable) as error:
            event["error"] = (
                f"The triggerer on {socket.gethostname()} cannot follow job {self.slot}: {error}\nA triggerer needs "
                "the same files and access as the worker. Give it those, put the credentials in the connection "
                "itself, or set deferrable=False."
            )
        except Exception as error:
            self.log.exception("The trigger failed.")
            event["error"] = f"The triggerer on {socket.gethostname()} failed while following {self.slot}: {error!r}"
        finally:
            await cancel_all([heartbeat])
        if event and self._was_frozen:
            # Let Airflow cancel us, if another trigger has taken over. That one would take our failure for a clear.
            await asyncio.sleep(STATE_INTERVAL)
        if not is_last:
            await self._log_file.set_aside()
        return event

    async def _open(self) -> Monitor:
        self._backend = await registry.abackend_for(self.target)
        job = await Job.open(self._backend, self.slot, Attempt(**self.owner), self.log, OUTAGE_TIMEOUT)
        return Monitor(job, storage.open_url, ViewPublisher(job.record.task, job.record.owner, self.log), logpipe.room)

    async def _notice_freezes(self) -> None:
        while not self._was_frozen:
            due = time.monotonic() + STATE_INTERVAL
            try:
                await asyncio.sleep(STATE_INTERVAL)
            finally:
                self._was_frozen = time.monotonic() > due + FREEZE_SECONDS

    async def _follow(self, monitor: Monitor) -> None:
        """Return when a worker is needed, or never if the task turns out to be over.

        Airflow cancels a cleared task's trigger only when it schedules the task again, which in a paused DAG may be
        never, so we ask now and then. A trigger that fired in that state would only be started anew.
        """
        record = monitor.job.record
        if not (record.verdict and await _is_over(record.task)):
            following, asking = asyncio.create_task(monitor.follow()), asyncio.create_task(_until_over(record.task))
            try:
                done, _ = await asyncio.wait([following, asking], return_when=asyncio.FIRST_COMPLETED)
            finally:
                following.cancel()
                asking.cancel()
                await finish_despite_cancel(asyncio.wait([following, asking]))
            if following in done:
                return result_of(following)
            result_of(asking)
        await self._warn_unless_stopped(_stop(monitor, "over"))
        return await asyncio.Future()

    async def _leave(self) -> None:
        opening = self._opening
        try:
            if opening and not self._fired and not self._is_shutdown:
                await self._warn_unless_stopped(self._stop_if_unwanted(opening))
            if opening and opening.done() and not (opening.cancelled() or opening.exception()):
                await opening.result().wait_for_uploads()
        except Exception:  # Airflow would drop it
            self.log.exception("The trigger failed while ending. Check the job with `airflow-zernel list`.")
        finally:
            if opening:
                opening.cancel()
            if self._backend:
                await self._backend.close()
            if self._log_file:
                await self._log_file.settle()

    async def _stop_if_unwanted(self, opening: asyncio.Task[Monitor]) -> None:
        """Being cancelled proves nothing, so wait until the task's state and the record give a clear answer."""
        monitor, backoff = await opening, Backoff(first=1.0)
        job, give_up_at = monitor.job, time.monotonic() + OUTAGE_TIMEOUT
        if await _is_over(job.record.task):  # this answer needs no record, whose disk may hang
            return await _stop(monitor, "over")
        while time.monotonic() < give_up_at:
            await job.ask(job.reload)
            before = job.record
            state = await _task_state(before.task, STATE_TRIES)
            await job.ask(job.reload)
            if state in identity.OVER:
                return await _stop(monitor, state or "cleared or deleted")
            # After a trigger has fired, the task is on its way to a worker too, but the record then shows why.
            is_live = before.started and not job.record.verdict and job.record.name == before.name
            if not is_live or state not in ("scheduled", "queued", "running"):
                return None
            # That leaves a clear, unless another trigger took over and crashed, and a retry is coming to adopt the job.
            if state != "running" and (before.owner.is_last or not self._was_frozen):
                return await _stop(monitor, state)
            await backoff.sleep()  # the next try may still fail before it gets to this job
        raise Unreachable("The task's next try has not taken the job over.")

    async def _stop_lost_job(self) -> None:
        assert self._backend
        await stop_lost_job(self._backend, self.slot, self.log)

    async def _warn_unless_stopped(self, stopping: Coroutine[Any, Any, None]) -> None:
        try:
            try:
                await stopping
            except RecordLost:
                await self._stop_lost_job()
        except Superseded:
            pass
        except ZernelError as error:
            self.log.warning(f"Job {self.slot} may still be running. Check with `airflow-zernel list`. {error}")


async def _stop(monitor: Monitor, state: str) -> None:
    job = monitor.job
    if not job.record.spec.wait_for_completion:
        await job.ask(job.reload)
        if job.record.started:  # another trigger has fired, and the job is meant to outlive its task
            return
    if not job.record.verdict:
        job.log.info(f"Stopping job {job.record.name}, since its task is now {state}.")
    await stop_job(monitor, STOPPED_IN_AIRFLOW, extra_time=OUTAGE_TIMEOUT)
    await job.clean_up()


async def _until_over(task: Task) -> None:
    while True:
        await asyncio.sleep(STATE_INTERVAL)
        async with _asking.passage():
            began = time.monotonic()
            if await _is_over(task):
                return
            await asyncio.sleep(rest_after(time.monotonic() - began, STATE_SPACING))


async def _is_over(task: Task) -> bool:
    try:
        return await _task_state(task) in identity.OVER
    except NoAnswer:
        return False


async def _task_state(task: Task, tries: int = 1) -> str | None:
    backoff = Backoff()
    while True:
        try:
            return await identity.atask_state(task)
        except Exception as error:
            if (tries := tries - 1) == 0:
                raise NoAnswer(f"Airflow did not give the task's state: {error!r}") from None
        await backoff.sleep()
