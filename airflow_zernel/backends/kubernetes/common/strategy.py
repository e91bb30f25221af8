"""What differs between a training job and a user's manifest. The backend chooses one strategy for each record."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from airflow_zernel.backends.kubernetes.api.client import ApiClient
from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.common.log_tasks import LogTasks
from airflow_zernel.backends.kubernetes.common.tracker import Tracker
from airflow_zernel.backends.kubernetes.common.wakeup import Wakeup
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Record
from airflow_zernel.core.shipping.bundle import Bundle


class Strategy(Protocol):
    """Creates, tracks and deletes one sort of job in one namespace.

    A method with the name of one of the core's `Backend` keeps that one's contract. `owner` refers to the stored
    record, which owns all that is created.
    """

    def plan(self, record: Record) -> str: ...

    async def check(self, client: ApiClient, record: Record, log: Log) -> None: ...

    async def stage(
        self, client: ApiClient, record: Record, owner: Object, bundle: Bundle | None, log: Log
    ) -> None: ...

    async def start(
        self, client: ApiClient, record: Record, owner: Object, secrets: Mapping[str, str], token: str
    ) -> None: ...

    async def tracker(self, client: ApiClient, record: Record, wakeup: Wakeup, logs: LogTasks | None) -> Tracker: ...

    async def stop(self, client: ApiClient, record: Record) -> None: ...

    async def remove(self, client: ApiClient, record: Record, *, keep_code: bool) -> None: ...

    async def set_priority(self, client: ApiClient, record: Record, priority_class: str) -> None:
        """Change the priority of a job that waits in a queue."""

    async def job_pods(self, client: ApiClient, record: Record) -> JobPods:
        """Return the generation's pods, for a sensor."""


class JobPods(NamedTuple):
    """The pods that do a job's work, and what may still become of them."""

    pods: list[Object]
    expected: int  # how many there will be at least
    may_be_replaced: bool  # A pod that has ended may be followed by a new one.
    deleted_job: str | None = None  # the job object's kind and name, if it is gone and nothing replaces it
