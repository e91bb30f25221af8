"""What only a waiting job needs to know: its events, and its place in a queue.

They only explain, so a job does without them if they cannot be read.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from airflow_zernel.backends.kubernetes import names, queues
from airflow_zernel.backends.kubernetes.api.client import Client
from airflow_zernel.backends.kubernetes.api.credentials import Credentials
from airflow_zernel.backends.kubernetes.api.informer import Label, Query, View, observe
from airflow_zernel.backends.kubernetes.api.resources import EVENTS, POD_GROUPS, Object, Resource
from airflow_zernel.backends.kubernetes.building.kinds import Kind
from airflow_zernel.backends.kubernetes.preflight import is_served
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.core.errors import ZernelError


class Explanations:
    def __init__(self, credentials: Credentials, client: Client, kind: Kind, changed: Callable[[], None]) -> None:
        self._credentials, self._client, self._changed = credentials, client, changed
        self._namespace, self._key = kind.options.namespace, names.generation_key(kind.name) or ""
        self._views = AsyncExitStack()
        self._events: View | None = None
        self._workloads: View | None = None
        self._groups: View | None = None
        self._has_volcano: bool | None = None
        self._evicted: list[Object] | None = None

    @property
    def events(self) -> list[Object]:
        return trouble.oldest_first(_live(self._events))

    @property
    def queued_as(self) -> list[Object]:
        """Kueue's workloads and Volcano's pod groups."""
        return [*(self._evicted or _live(self._workloads)), *_live(self._groups)]

    async def open(self, job: Object | None) -> None:
        namespace = self._namespace
        if not self._events:
            self._events = await self._observe(Query(EVENTS, namespace, "", names.by_subject), self._key)
        if not job:
            return
        # An operator or a runtime that is set up for Volcano queues every job there, whatever the task says.
        if not self._groups and await self._finds_volcano():
            self._groups = await self._observe(Query(POD_GROUPS, namespace, "", names.by_name), self._key)
        if not self._workloads and queues.is_suspended(job) and (resource := await self._workload_resource(job)):
            query = Query(resource, namespace, queues.KUEUE_JOB_UID, Label(queues.KUEUE_JOB_UID))
            self._workloads = await self._observe(query, job["metadata"]["uid"])

    async def ask_why_suspended(self, job: Object) -> None:
        """Once, and at once, since a job that was suspended as it ran is about to be deleted."""
        if self._evicted is None:
            self._evicted = []
            with suppress(ZernelError):
                if workloads := await self._workload_resource(job):
                    selector = f"{queues.KUEUE_JOB_UID}={job['metadata']['uid']}"
                    self._evicted = await self._client.list(workloads, self._namespace, selector)

    async def close(self) -> None:
        self._events = self._workloads = self._groups = None
        await self._views.aclose()

    async def _finds_volcano(self) -> bool:
        if self._has_volcano is None:
            with suppress(ZernelError):
                self._has_volcano = await is_served(self._client, POD_GROUPS)
        return bool(self._has_volcano)

    async def _workload_resource(self, job: Object) -> Resource | None:
        if queues.KUEUE_QUEUE in job["metadata"]["labels"]:
            with suppress(ZernelError):
                return await queues.kueue_resource(self._client, "Workload", "workloads")
        return None

    async def _observe(self, query: Query, key: str) -> View:
        self._changed()  # A watch that is shared has news from the start.
        return await self._views.enter_async_context(observe(self._credentials, query, key, self._changed))


def _live(view: View | None) -> list[Object]:
    return list(view.live.values()) if view else []
