"""The trigger that follows a job while its task is deferred. It may stop a job, but only a worker starts one."""

from __future__ import annotations

import asyncio
import math
import socket
import time
import traceback
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_zernel.bridge import identity, logpipe, registry, storage
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.backoff import Backoff, retry_until_reachable
from airflow_zernel.core.errors import BadSpec, RecordLost, Refused, Superseded, Unreachable, ZernelError
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.job import OUTAGE_TIMEOUT, Job, read_intact
from airflow_zernel.core.log import Log, NoLog
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.pace import Gate, rest_after
from airflow_zernel.core.setbacks import FailureKind, TriggerFailure
from airflow_zernel.core.stopping import stop_job, stop_lost_job
from airflow_zernel.core.tasks import cancel_all, finish_despite_cancel, result_of
from airflow_zernel.core.worker import STOPPED_IN_AIRFLOW
from airflow_zernel.triggers.base import OnceTrigger
from airflow_zernel.triggers.job_log import JobLog
from airflow_zernel.ui.publisher import ViewPublisher

# A trigger that was cancelled asks this often for an answer, before it leaves the job running.
STATE_TRIES = 5
# Between one trigger's questions about its task, and between those of any two, which hold up all logs.
STATE_INTERVAL, STATE_SPACING = 10.0, 0.5
# A timer that is this late shows that the triggerer was frozen, and that another may have taken over meanwhile.
FREEZE_SECONDS = 5.0
# How long the target may be silent, at a trigger's start and later, before a worker is asked to take a second look.
FIRST_CONTACT_TIMEOUT, SILENCE_TIMEOUT = 90.0, 300.0
TRACEBACK_FRAMES = 6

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
        self._job_log: JobLog | None = None
        self._silence = Unreachable("Its target does not answer.")
        self._is_worker_coming = True  # for this try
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
        self._job_log, failure = JobLog(self), None
        heartbeat = asyncio.create_task(self._notice_freezes())
        try:
            # It is not cancelled with us, since a task that is stopped this early still needs its job to be found.
            self._opening = asyncio.create_task(self._open())
            await asyncio.wait([self._opening], timeout=FIRST_CONTACT_TIMEOUT)
            if not self._opening.done():
                raise self._silence
            await self._follow(result_of(self._opening))
        except Superseded:
            self._is_worker_coming = False
        except RecordLost as error:
            await self._warn_unless_stopped(self._stop_lost_job())
            failure = self._failure("denied", f"It finds no such job, so it may be looking in another place. {error}")
        except (BadSpec, Refused, Unreachable) as error:
            failure = self._failure("unanswered" if isinstance(error, Unreachable) else "denied", str(error))
        except Exception as error:
            self.log.exception("The trigger failed.")
            failure = self._failure("crashed", "".join(traceback.format_exception(error, limit=-TRACEBACK_FRAMES)))
        finally:
            await cancel_all([heartbeat])
        if failure and self._was_frozen:
            # Let Airflow cancel us, if another trigger has taken over. That one would take our failure for a clear.
            await asyncio.sleep(STATE_INTERVAL)
        return failure.model_dump(mode="json", exclude_none=True) if failure else {}

    async def _before_firing(self) -> None:
        await self._close_log()

    @property
    def _monitor(self) -> Monitor | None:
        opening = self._opening
        is_open = opening and opening.done() and not (opening.cancelled() or opening.exception())
        return opening.result() if opening and is_open else None

    @property
    def _log_of_job(self) -> Log:
        return self._job_log.log if self._job_log else self.log

    def _failure(self, kind: FailureKind, why: str) -> TriggerFailure:
        return TriggerFailure(
            error=f"The triggerer on {socket.gethostname()} cannot follow job {self.slot}: {why}",
            kind=kind,
            overdue_at=self._monitor.job.record.overdue_at if self._monitor else None,
            transcript=self._job_log.transcript if self._job_log and kind != "crashed" else None,
        )

    async def _open(self) -> Monitor:
        async def open_job() -> Job:
            try:
                self._backend = self._backend or await registry.abackend_for(self.target)
                return await Job.open(self._backend, self.slot, Attempt(**self.owner), self.log, timeout=0)
            except Unreachable as error:
                self._silence = error
                raise

        job = await retry_until_reachable(open_job, self.log, OUTAGE_TIMEOUT)
        assert self._job_log
        await self._job_log.begin(job.record)
        job.log = self._job_log.log
        return Monitor(job, storage.open_url, ViewPublisher(job.record.task, job.record.owner, job.log), logpipe.room)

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
            work = monitor.follow(), _until_over(record.task), _until_cut_off(monitor)
            following, *_ = tasks = [asyncio.create_task(each) for each in work]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
                await finish_despite_cancel(asyncio.wait(tasks))
            if following in done:
                return result_of(following)
            result_of(next(task for task in tasks if task in done))
        await self._warn_unless_stopped(self._stop(monitor, "over"))
        return await asyncio.Future()

    async def _leave(self) -> None:
        opening = self._opening
        try:
            if opening and not self._fired and not self._is_shutdown:
                await self._warn_unless_stopped(self._stop_if_unwanted(opening))
            if self._monitor:
                await self._monitor.wait_for_uploads()
        except Exception:  # Airflow would drop it
            self.log.exception("The trigger failed while ending. Check the job with `airflow-zernel list`.")
        finally:
            if opening:
                opening.cancel()
            if self._backend:
                await self._backend.close()
            await self._close_log()

    async def _close_log(self) -> None:
        job_log, self._job_log = self._job_log, None
        if job_log:
            await job_log.close(is_worker_coming=self._is_worker_coming)

    async def _stop_if_unwanted(self, opening: asyncio.Task[Monitor]) -> None:
        """Being cancelled proves nothing, so wait until the task's state and the record give a clear answer."""
        monitor, backoff = await opening, Backoff(first=1.0)
        job, give_up_at = monitor.job, time.monotonic() + OUTAGE_TIMEOUT
        if await _is_over(job.record.task):  # this answer needs no record, whose disk may hang
            return await self._stop(monitor, "over")
        while time.monotonic() < give_up_at:
            await job.ask(job.reload)
            before = job.record
            state = await _task_state(before.task, STATE_TRIES)
            await job.ask(job.reload)
            if state in identity.OVER:
                return await self._stop(monitor, state or "cleared or deleted")
            # After a trigger has fired, the task is on its way to a worker too, but the record then shows why.
            is_live = before.started and not job.record.verdict and job.record.name == before.name
            if not is_live or state not in ("scheduled", "queued", "running"):
                return None
            # That leaves a clear, unless another trigger took over and failed, and a worker is coming to look.
            if state != "running" and not self._was_frozen:
                return await self._stop(monitor, state)
            await backoff.sleep()  # the next try may still fail before it gets to this job
        raise Unreachable("The task's next try has not taken the job over.")

    async def _stop(self, monitor: Monitor, state: str) -> None:
        job, self._is_worker_coming = monitor.job, False
        if not job.record.spec.wait_for_completion:
            await job.ask(job.reload)
            if job.record.started:  # another trigger has fired, and the job is meant to outlive its task
                return
        if not job.record.verdict:
            job.log.info(f"Stopping job {job.record.name}, since its task is now {state}.")
        await stop_job(monitor, STOPPED_IN_AIRFLOW, extra_time=OUTAGE_TIMEOUT)
        await job.clean_up()

    async def _stop_lost_job(self) -> None:
        assert self._backend
        await stop_lost_job(self._backend, self.slot, self._log_of_job)

    async def _warn_unless_stopped(self, stopping: Coroutine[Any, Any, None]) -> None:
        try:
            try:
                await stopping
            except RecordLost:
                await self._stop_lost_job()
        except Superseded:
            self._is_worker_coming = False
        except ZernelError as error:
            self._log_of_job.warning(f"Job {self.slot} may still be running. Check with `airflow-zernel list`. {error}")


async def _until_cut_off(monitor: Monitor) -> None:
    """Raise `Unreachable` once the target has been silent for long, or until the job's time limit."""
    job = monitor.job

    async def read_record() -> None:
        try:
            await read_intact(job.backend, job.record.slot)
        except Refused as error:  # A permission that is lost may come back.
            raise Unreachable(str(error)) from None

    while True:
        await asyncio.sleep(2 * STATE_INTERVAL)
        if monitor.may_be_cut_off:
            left = (job.record.overdue_at or math.inf) - time.time()
            await retry_until_reachable(read_record, NoLog(), min(left, SILENCE_TIMEOUT))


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
