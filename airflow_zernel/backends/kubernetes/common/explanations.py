"""Gets the objects that explain why a job waits: its events, and its place in a queue.

They only explain, so a job does without those that it may not read.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from airflow_zernel.backends.kubernetes.api.client import ApiClient
from airflow_zernel.backends.kubernetes.api.discovery import is_served
from airflow_zernel.backends.kubernetes.api.informer import ALL, Label, ObjectView, Query, everything, observe
from airflow_zernel.backends.kubernetes.api.resources import EVENTS, POD_GROUPS, Object, Resource, dig
from airflow_zernel.backends.kubernetes.common import names, queues
from airflow_zernel.backends.kubernetes.common.job_object import JobAddress
from airflow_zernel.core.errors import ZernelError

# A single look asks for each pod's events by itself. Pods that wait together mostly wait for the same reason.
MAX_PODS_ASKED_ABOUT = 3


@dataclass(frozen=True)
class Explanations:
    """A waiting job's events, oldest first, its Kueue workloads and its Volcano pod groups."""

    events: Sequence[Object] = ()
    workloads: Sequence[Object] = ()
    pod_groups: Sequence[Object] = ()


class ExplanationSource:
    """Gets one job's `Explanations`: through shared watches for a watch, or by requests for a single look."""

    def __init__(self, client: ApiClient, address: JobAddress, changed: Callable[[], None]) -> None:
        self._client, self._namespace, self._name, self._changed = client, address.namespace, address.name, changed
        self._key = names.generation_key(address.name)  # None for a name that the user chose
        self._stack = AsyncExitStack()
        self._views: dict[str, list[ObjectView]] = {}  # by the field of `Explanations`

    async def follow(self, job: Object) -> Explanations:
        """Return what is known so far, and keep it up to date until `close`."""
        namespace, uid = self._namespace, job["metadata"]["uid"]
        if "events" not in self._views:
            sort = names.by_subject if self._key else everything
            await self._observe("events", Query(EVENTS, namespace, "", sort), self._key or ALL)
        with suppress(ZernelError):
            if "workloads" not in self._views and (workloads := await self._workload_resource(job)):
                query = Query(workloads, namespace, queues.KUEUE_JOB_UID, Label(queues.KUEUE_JOB_UID))
                await self._observe("workloads", query, uid)
            self._views.setdefault("workloads", [])
        with suppress(ZernelError):
            # An operator or a runtime that is set up for Volcano queues every job there, whatever the task says.
            if "pod_groups" not in self._views and await is_served(self._client, POD_GROUPS):
                await self._observe("pod_groups", Query(POD_GROUPS, namespace, "", _by_job), self._key, uid)
            self._views.setdefault("pod_groups", [])
        events = self._of_job(job, self._live("events"))
        return Explanations(events, self._live("workloads"), self._live("pod_groups"))

    async def fetch(self, job: Object, unstarted: Sequence[Object], *, lacks_pods: bool) -> Explanations:
        """Return them as they are now. A namespace may have thousands of events, so only some are asked for."""
        own_keys = {self._key, job["metadata"]["uid"]} - {None}
        groups = [each for each in await self._list(POD_GROUPS) if _by_job(each) in own_keys]
        subjects = {each["metadata"]["name"] for each in (job, *groups, *unstarted[:MAX_PODS_ASKED_ABOUT])}
        # A JobSet's Jobs, whose names we do not know, say why they cannot create pods.
        selectors = [f"involvedObject.name={name}" for name in subjects] + ["reason=FailedCreate"] * lacks_pods
        events = {
            each["metadata"]["uid"]: each for fields in selectors for each in await self._list(EVENTS, "", fields)
        }
        return Explanations(self._of_job(job, events.values()), await self.fetch_workloads(job), groups)

    async def fetch_evictions(self) -> dict[str, str]:
        """Return why kubelets have evicted pods, by UID. A pod itself shows that only after its containers' end."""
        events = await self._list(EVENTS, "", "reason=Evicted,type=Warning")
        return {dig(each, "involvedObject", "uid"): each.get("message", "") for each in events}

    async def fetch_workloads(self, job: Object) -> list[Object]:
        with suppress(ZernelError):
            if workloads := await self._workload_resource(job):
                return await self._list(workloads, f"{queues.KUEUE_JOB_UID}={job['metadata']['uid']}")
        return []

    async def close(self) -> None:
        self._views = {}
        await self._stack.aclose()

    def _of_job(self, job: Object, events: Iterable[Object]) -> list[Object]:
        """An earlier job may have had the name that the user chose, so then the event's time counts too."""

        def is_own(event: Object) -> bool:
            if self._key:
                return names.by_subject(event) == self._key
            is_new = event["metadata"]["creationTimestamp"] >= job["metadata"]["creationTimestamp"]
            return bool(is_new and event["involvedObject"].get("name", "").startswith(self._name))

        return sorted((event for event in events if event.get("message") and is_own(event)), key=_time_of)

    def _live(self, field: str) -> list[Object]:
        views = self._views.get(field, [])
        for view in views:
            view.raise_if_broken()
        return [item for view in views for item in view.live.values()]

    async def _list(self, resource: Resource, labels: str = "", fields: str = "") -> list[Object]:
        with suppress(ZernelError):
            return await self._client.list(resource, self._namespace, labels, fields=fields)
        return []

    async def _workload_resource(self, job: Object) -> Resource | None:
        is_queued = queues.KUEUE_QUEUE in job["metadata"]["labels"]
        return await queues.kueue_resource(self._client, "Workload", "workloads") if is_queued else None

    async def _observe(self, field: str, query: Query, *keys: str | None) -> None:
        observing = (observe(self._client.credentials, query, key, self._changed) for key in keys if key)
        self._views[field] = [await self._stack.enter_async_context(each) for each in observing]


def _by_job(pod_group: Object) -> str | None:
    owners = (str(owner["uid"]) for owner in dig(pod_group, "metadata", "ownerReferences") or ())
    return names.by_name(pod_group) or next(owners, None)


def _time_of(event: Object) -> str:
    return dig(event, "series", "lastObservedTime") or event.get("lastTimestamp") or event.get("eventTime") or ""
