"""Events and queues, which say why a job waits. They only explain, so a job does without those that cannot be read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from airflow_zernel.backends.kubernetes import names, queues
from airflow_zernel.backends.kubernetes.api.client import Client
from airflow_zernel.backends.kubernetes.api.credentials import Credentials
from airflow_zernel.backends.kubernetes.api.informer import Label, Query, View, observe
from airflow_zernel.backends.kubernetes.api.resources import EVENTS, POD_GROUPS, Object, dig
from airflow_zernel.backends.kubernetes.manifests.job import ManifestJob
from airflow_zernel.backends.kubernetes.preflight import is_served
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.core.errors import ZernelError


class Hints:
    def __init__(self, credentials: Credentials, client: Client, job: ManifestJob, changed: Callable[[], None]) -> None:
        self._credentials, self._client, self._job, self._changed = credentials, client, job, changed
        self._stack = AsyncExitStack()
        self._views: dict[str, View] = {}
        self._since = ""  # when the job was created

    @property
    def events(self) -> list[Object]:
        """Those of a job with the user's own name may be an earlier namesake's, so they are told by their time too."""
        own = (
            each for each in self._live("events") if each["involvedObject"].get("name", "").startswith(self._job.name)
        )
        return trouble.oldest_first(each for each in own if each["metadata"]["creationTimestamp"] >= self._since)

    @property
    def workloads(self) -> list[Object]:
        return self._live("workloads")

    @property
    def pod_groups(self) -> list[Object]:
        return self._live("groups")

    async def open(self, found: Object) -> None:
        if self._views:
            return
        job, metadata = self._job, found["metadata"]
        self._since = metadata["creationTimestamp"]
        sort, key = (_everything, "all") if job.manifest.keeps_name else (names.by_subject, job.key)
        await self._observe("events", Query(EVENTS, job.namespace, "", sort), key)
        with suppress(ZernelError):
            if queues.KUEUE_QUEUE in metadata["labels"] and (
                workloads := await queues.kueue_resource(self._client, "Workload", "workloads")
            ):
                query = Query(workloads, job.namespace, queues.KUEUE_JOB_UID, Label(queues.KUEUE_JOB_UID))
                await self._observe("workloads", query, metadata["uid"])
            if await is_served(self._client, POD_GROUPS):
                await self._observe("groups", Query(POD_GROUPS, job.namespace, "", _by_owner), metadata["uid"])
        self._changed()

    async def close(self) -> None:
        self._views = {}
        await self._stack.aclose()

    def _live(self, name: str) -> list[Object]:
        return list(self._views[name].live.values()) if name in self._views else []

    async def _observe(self, name: str, query: Query, key: str) -> None:
        self._views[name] = await self._stack.enter_async_context(observe(self._credentials, query, key, self._changed))


def _everything(event: Object) -> str:
    return "all"


def _by_owner(item: Object) -> str | None:
    return next((str(owner["uid"]) for owner in dig(item, "metadata", "ownerReferences") or ()), None)
