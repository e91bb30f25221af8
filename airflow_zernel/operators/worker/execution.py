"""Connects Airflow's entry points, signals and results to the core's `Worker`."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.bridge import identity, outcome, registry, storage
from airflow_zernel.bridge.connections import secrets
from airflow_zernel.bridge.versions import AirflowTaskTimeout
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.blocking import BlockingLoop
from airflow_zernel.core.decide import EXECUTION_TIMEOUT
from airflow_zernel.core.errors import Interrupted, ZernelError
from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.identity import Task
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.worker import Worker, explain
from airflow_zernel.operators.worker.preparation import prepare_job
from airflow_zernel.operators.worker.reporter import JobReporter
from airflow_zernel.triggers.job import ZernelJobTrigger

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.operators.worker.owner import JobOwner

CLOSE_TIMEOUT = 5.0
NO_UPLOAD = (
    "log_dir: no task follows this job, so only what its nodes still have is uploaded, and only when "
    "ZernelCancelOperator or `airflow-zernel gc` cleans it up. A path on the nodes gets every line."
)


class TaskExecution:
    """One run of a task on a worker: from `execute`, or from a trigger's event, to a deferral or the task's end."""

    def __init__(self, operator: JobOwner, context: Context) -> None:
        self._operator, self._context, self._ti, self._log = operator, context, context["ti"], operator.log
        self._attempt = identity.attempt_of(self._ti)
        self._reporter = JobReporter(operator, context, self._log)
        self._loop = BlockingLoop()
        self._backend: Backend | None = None
        self._worker: Worker | None = None

    def interrupt(self) -> None:
        self._loop.interrupt()

    def begin(self) -> dict[str, Any]:
        def submit() -> Record:
            task = self._task()
            with tempfile.TemporaryDirectory(prefix="zernel-") as scratch:
                with _without_collection():
                    job = prepare_job(self._operator, self._context, task, self._attempt, Path(scratch), self._log)
                worker = self._worker_on(job.backend)
                self._loop.run(worker.submit(job.record, job.bundle))
            return self._loop.run(worker.carry_on())

        return self._run(submit, None, may_have_job=self._attempt.try_number > 1)

    def resume(self, slot: str | None, target: Any, error: BaseException | None) -> dict[str, Any]:
        """Carry on after a deferral. If the trigger did not fire, `slot` and `target` are None."""

        def reopen() -> Record:
            with _without_collection():
                worker = self._worker_on(registry.stored_backend_for(target) if target else self._operator._backend())
            timed_out = isinstance(error, AirflowTaskTimeout)
            self._loop.run(worker.resume(slot or self._task().slot, error, timed_out=timed_out))
            return self._loop.run(worker.carry_on())

        return self._run(reopen, slot, may_have_job=True)

    def _run(self, work: Callable[[], Record], slot: str | None, *, may_have_job: bool) -> dict[str, Any]:
        try:
            try:
                record = work()
            except BaseException as error:
                self._break_off(slot, error, may_have_job=may_have_job)
                raise
        except ZernelError as error:
            raise self._failure(explain(error)) from None
        except AirflowTaskTimeout:
            raise self._failure(EXECUTION_TIMEOUT) from None
        finally:
            self._close()
        if record.needs_following:
            self._defer(record)
        return self._conclude(record)

    def _worker_on(self, backend: Backend) -> Worker:
        defers = self._operator.deferrable is not False and registry.type_of(backend.target).can_defer
        airflow = _AirflowServices(self._reporter, self._log)
        self._backend = backend
        self._worker = Worker(backend, self._attempt, airflow, self._log, storage.open_url, defers=defers)
        return self._worker

    def _break_off(self, slot: str | None, error: BaseException, *, may_have_job: bool) -> None:
        """However the work breaks off, the job is either stopped or left for a retry to adopt."""
        if not (may_have_job or (self._worker and self._worker.has_job)):
            return None
        try:
            worker, slot = self._worker or self._worker_on(self._operator._backend()), slot or self._task().slot
        except ZernelError:  # as a rule the very error that is being raised
            return None
        while True:
            with contextlib.suppress(Interrupted, AirflowTaskTimeout):  # one more reason to stop must not end the stop
                return self._loop.run(worker.break_off(slot, error, timed_out=isinstance(error, AirflowTaskTimeout)))

    def _close(self) -> None:
        if self._backend:
            with contextlib.suppress(Interrupted, asyncio.TimeoutError):
                self._loop.run(asyncio.wait_for(self._backend.close(), CLOSE_TIMEOUT))
        self._loop.close()

    def _defer(self, record: Record) -> None:
        where: dict[str, Any] = {"slot": record.slot, "target": record.target}
        self._operator.defer(
            trigger=ZernelJobTrigger(owner=self._attempt.model_dump(), **where),
            method_name="execute_complete",
            kwargs=where,
            timeout=record.deferral_timeout(time.time()),
        )

    def _conclude(self, record: Record) -> dict[str, Any]:
        if record.spec.log_url and not (record.verdict or record.failure):
            self._log.warning(NO_UPLOAD)
        self._reporter.conclude(record)
        if record.failure:
            raise self._failure(record.failure)
        return outcome.summary(record)

    def _task(self) -> Task:
        return identity.task_of(self._ti, identity.deployment_id())

    def _failure(self, diagnosis: Diagnosis) -> Exception:
        failure = outcome.failure(diagnosis, self._operator.no_retry_on or ())
        self._ti.xcom_push("diagnosis", failure.diagnosis)
        self._reporter.show_failure(diagnosis)
        return failure


class _AirflowServices:
    """What the core's `Worker` needs of Airflow."""

    def __init__(self, reporter: JobReporter, log: Log) -> None:
        self._reporter, self._log = reporter, log

    def check(self, draft: Record) -> None:
        self.secrets(draft)
        if draft.spec.log_url:
            storage.check_log_url(draft.spec.log_url, draft.slot)

    def secrets(self, record: Record) -> Mapping[str, str]:
        return secrets.resolve(record.spec.secrets)

    def is_over(self, task: Task) -> bool:
        try:
            return identity.task_state(task) in identity.OVER
        except Exception as error:  # with no answer, the job lives
            self._log.warning(f"Airflow did not give the task's state: {error}")
            return False

    async def show(self, record: Record) -> None:
        await self._reporter.show(record)

    async def observe(self, record: Record, snapshot: Snapshot) -> None:
        await self._reporter.publisher(record, snapshot)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector. GPUs wait while a client library is imported, and it would slow that down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
