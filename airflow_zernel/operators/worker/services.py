"""Airflow's side of the core's `Worker`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from airflow_zernel.bridge import identity, logpage, storage, supervisor
from airflow_zernel.bridge.connections import secrets
from airflow_zernel.bridge.xcoms import XComs
from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.identity import Task
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Record
from airflow_zernel.operators.worker.reporter import JobReporter


class AirflowServices:
    """What the core's `Worker` needs of Airflow."""

    def __init__(self, ti: Any, reporter: JobReporter, log: Log) -> None:
        self._reporter, self._log = reporter, log
        self.xcoms = XComs.of(identity.task_of(ti, ""), supervisor.send_from_worker)
        self.shows_every_worker = logpage.is_remote()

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
