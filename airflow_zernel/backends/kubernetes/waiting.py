"""What only a waiting job needs to know: its events, and its place in a queue.

They only explain, so a job does without them if they cannot be read.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from airflow_zernel.backends.kubernetes import names, queues, trouble
from airflow_zernel.backends.kubernetes.client import Client
from airflow_zernel.backends.kubernetes.credentials import Credentials
from airflow_zernel.backends.kubernetes.informer import Label, Query, View, observe
from airflow_zernel.backends.kubernetes.kinds import Kind
from airflow_zernel.backends.kubernetes.resources import EVENTS, POD_GROUPS, Object, Resource
from airflow_zernel.core.errors import ZernelError


class Explanations:
    def __init__(self, credentials: Credentials, client: Client, kind: Kind, changed: Callable[[], None]) -> None:
        self._credentials, self._client, self._options, self._changed = credentials, client, kind.options, changed
        self._key = names.generation_key(kind.name) or ""
        self._views = AsyncExitStack()
        self._events: View | None = None
        self._queue: View | None = None
        self._evicted: list[Object] | None = None

    @property
    def events(self) -> list[Object]:
        return trouble.oldest_first(self._events.live.values()) if self._events else []

    @property
    def queued_as(self) -> list[Object]:
        """Kueue's workloads, or Volcano's pod groups."""
        return self._evicted or (list(self._queue.live.values()) if self._queue else [])

    async def open(self, job: Object | None) -> None:
        namespace = self._options.namespace
        if not self._events:
            self._events = await self._observe(Query(EVENTS, namespace, "", names.by_subject), self._key)
        if self._queue or not job:
            return
        if self._options.volcano_queue:
            self._queue = await self._observe(Query(POD_GROUPS, namespace, "", names.by_name), self._key)
        elif queues.is_suspended(job) and (workloads := await self._workloads(job)):
            query = Query(workloads, namespace, queues.KUEUE_JOB_UID, Label(queues.KUEUE_JOB_UID))
            self._queue = await self._observe(query, job["metadata"]["uid"])

    async def ask_why_suspended(self, job: Object) -> None:
        """Once, and at once, since a job that was suspended as it ran is about to be deleted."""
        if self._evicted is None:
            self._evicted = []
            with suppress(ZernelError):
                if workloads := await self._workloads(job):
                    selector = f"{queues.KUEUE_JOB_UID}={job['metadata']['uid']}"
                    self._evicted = await self._client.list(workloads, self._options.namespace, selector)

    async def close(self) -> None:
        self._events = self._queue = None
        await self._views.aclose()

    async def _workloads(self, job: Object) -> Resource | None:
        if queues.KUEUE_QUEUE in job["metadata"]["labels"]:
            with suppress(ZernelError):
                return await queues.kueue_resource(self._client, "Workload", "workloads")
        return None

    async def _observe(self, query: Query, key: str) -> View:
        self._changed()  # A watch that is shared has news from the start.
        return await self._views.enter_async_context(observe(self._credentials, query, key, self._changed))
