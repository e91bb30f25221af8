"""One stay of a task on a worker: from `execute`, or from a trigger's event, to a deferral or the task's end."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.compat import AirflowTaskTimeout, TaskDeferred
from airflow_zernel.core import submission
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.blocking import BlockingLoop
from airflow_zernel.core.claim import claim
from airflow_zernel.core.decide import EXECUTION_TIMEOUT
from airflow_zernel.core.errors import BadSpec, Interrupted, Refused, Superseded, ZernelError
from airflow_zernel.core.halting import halt
from airflow_zernel.core.identity import Task
from airflow_zernel.core.job import Job
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.runtime import drafts, identity, outcome
from airflow_zernel.runtime.connections import secrets, targets
from airflow_zernel.runtime.publicity import Publicity
from airflow_zernel.triggers.job import ZernelJobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.operators.base import JobOperator

CLEAN_UP_PATIENCE = 600.0
GLIMPSE_PATIENCE = 30.0
NO_UPLOAD = (
    "log_dir: no task follows this job, so only what its nodes still have is uploaded, and only when "
    "ZernelCancelOperator or `airflow-zernel gc` cleans it up. A path on the nodes gets every line."
)


class Shift:
    def __init__(self, operator: JobOperator, context: Context) -> None:
        self._operator, self._context, self._ti = operator, context, context["ti"]
        self._attempt = identity.attempt_of(self._ti)
        self._log = operator.log
        self._publicity = Publicity(operator, context, self._log)
        self._loop = BlockingLoop()
        self._backend: Backend | None = None
        self._job: Job | None = None

    def interrupt(self) -> None:
        self._loop.interrupt()

    def begin(self) -> dict[str, Any]:
        return self._work(self._submit)

    def resume(self, slot: str | None, target: Any, trouble: BaseException | None) -> dict[str, Any]:
        """`slot` and `target` are None if Airflow resumes the task without its trigger's word."""

        def reopen() -> Job:
            with _without_collection():
                self._backend = targets.backend_for(target) if target else self._operator._backend()
            name = slot or self._task().slot
            self._job = self._loop.run(Job.open(self._backend, name, self._attempt, self._log))
            if trouble and not self._job.record.verdict:
                raise trouble
            return self._job

        return self._work(reopen)

    def _work(self, find_job: Callable[[], Job]) -> dict[str, Any]:
        try:
            with self._minding_the_job():
                return self._carry_on(find_job())
        except ZernelError as error:
            raise self._failure(outcome.explain(error)) from None
        except AirflowTaskTimeout:
            raise self._failure(EXECUTION_TIMEOUT) from None
        finally:
            if self._backend:
                with contextlib.suppress(Interrupted, asyncio.TimeoutError):
                    self._loop.run(asyncio.wait_for(self._backend.close(), 5))
            self._loop.close()

    def _submit(self) -> Job:
        task = self._task()
        with tempfile.TemporaryDirectory(prefix="zernel-") as scratch:
            with _without_collection():
                draft = drafts.draw_up(self._operator, self._context, task, self._attempt, Path(scratch), self._log)
            self._backend = draft.backend
            taking = submission.take_slot(draft.backend, draft.record, self._log, _check_needs, targets.storage)
            job = self._job = self._loop.run(taking)
            if not job.record.staged:
                self._loop.run(submission.stage(job, draft.bundle))
        return job

    def _carry_on(self, job: Job) -> dict[str, Any]:
        while not job.record.verdict:
            if not (job.record.started or job.record.stop):
                self._loop.run(submission.launch(job, secrets.resolve(job.record.spec.secrets)))
            if job.record.started and not job.record.spec.wait_for_completion:
                if job.record.spec.log_url:
                    self._log.warning(f"{NO_UPLOAD}")
                self._publicity.conclude(job.record)
                return outcome.summary(job.record)
            self._publicity.show(job.record)
            if self._operator.deferrable is not False and job.record.target["type"] != "local":
                self._defer(job.record)
            self._loop.run(Monitor(job, targets.storage, self._publicity.board).follow())

        self._clean_up(job)
        self._publicity.conclude(job.record)
        if job.record.verdict.diagnosis:
            raise self._failure(job.record.verdict.diagnosis)
        return outcome.summary(job.record)

    def _defer(self, record: Record) -> None:
        # Airflow would refuse to defer a task that was stopped meanwhile, and then call none of our code.
        if self._is_over(record):
            raise Interrupted("The task was stopped.")
        where: dict[str, Any] = {"slot": record.slot, "target": record.target}
        # Airflow ignores `execution_timeout` in a deferral. The monitor keeps it, and this covers a lost target.
        timeout = record.deadline and max(record.deadline - time.time(), 0) + record.longest_stop
        self._operator.defer(
            trigger=ZernelJobTrigger(owner=self._attempt.model_dump(), **where),
            method_name="execute_complete",
            kwargs=where,
            timeout=timeout,
        )

    @contextlib.contextmanager
    def _minding_the_job(self) -> Iterator[None]:
        """However the shift breaks off, the job is either stopped or left for a retry to adopt."""
        try:
            yield
        except (TaskDeferred, Superseded):
            raise
        except BaseException as error:
            job = self._job or self._inherited_job()
            if job and not job.record.verdict:
                if reason := self._reason_to_stop(job.record, error):
                    self._halt(job, reason)
                else:
                    self._log.info(f"Job {job.record.name} is left running, for the next try to adopt.")
            raise

    def _inherited_job(self) -> Job | None:
        """That of an earlier try, if this one broke off before it had claimed the slot."""
        if self._attempt.try_number <= 1:
            return None
        with contextlib.suppress(ZernelError, asyncio.TimeoutError):
            self._backend = self._backend or self._operator._backend()
            record = self._loop.run(asyncio.wait_for(self._backend.records.read(self._task().slot), GLIMPSE_PATIENCE))
            if record and claim(record, self._attempt) != "give_way":
                return Job(self._backend, record, self._log)
        return None

    def _task(self) -> Task:
        return identity.task_of(self._ti, identity.deployment_id())

    def _reason_to_stop(self, record: Record, error: BaseException) -> Diagnosis | None:
        if isinstance(error, AirflowTaskTimeout):
            return EXECUTION_TIMEOUT
        if isinstance(error, BadSpec) or (isinstance(error, Refused) and not record.started):
            return outcome.explain(error)
        if self._attempt.is_last or isinstance(error, KeyboardInterrupt):
            return Diagnosis(cause="cancelled", message=f"The task's last try ended. {error}")
        if claim(record, self._attempt) == "replace" or self._is_over(record):
            return Diagnosis(cause="cancelled", message="The task was stopped in Airflow.")
        return None

    def _is_over(self, record: Record) -> bool:
        try:
            return identity.task_state(record.task) in identity.OVER
        except Exception as error:  # with no answer, the job lives
            self._log.warning(f"Airflow did not give the task's state: {error}")
            return False

    def _halt(self, job: Job, reason: Diagnosis) -> None:
        self._log.info(f"Stopping job {job.record.name}. {reason.message}")
        try:
            self._loop.run(halt(job, reason, targets.storage, self._publicity.board))
        except ZernelError as error:
            self._log.warning(f"the stop is not confirmed. Check with `airflow-zernel list`. {error}")
        else:
            self._clean_up(job)

    def _clean_up(self, job: Job) -> None:
        """Leftovers are no reason to fail a task whose job has ended."""
        try:
            self._loop.run(asyncio.wait_for(job.clean_up(), CLEAN_UP_PATIENCE))
        except (ZernelError, asyncio.TimeoutError) as error:
            self._log.warning(f"the job was not cleaned up, which `airflow-zernel gc` can do later. {error}")

    def _failure(self, diagnosis: Diagnosis) -> Exception:
        failure = outcome.failure(diagnosis, self._operator.no_retry_on or ())
        self._ti.xcom_push("diagnosis", failure.diagnosis)
        self._publicity.show_failure(diagnosis)
        return failure


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """GPUs wait while a client library is imported, and the garbage collector would go over it again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _check_needs(draft: Record) -> None:
    """What a new job needs of Airflow. One that is adopted has had it, and must not suffer from a passing outage."""
    secrets.resolve(draft.spec.secrets)
    if draft.spec.log_url:
        targets.check_log_url(draft.spec.log_url, draft.slot)
