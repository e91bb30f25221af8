"""Creates and deletes the objects of a user's manifest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Rejected
from airflow_zernel.backends.kubernetes.api.discovery import discover
from airflow_zernel.backends.kubernetes.api.resources import PODS, Object
from airflow_zernel.backends.kubernetes.common import queues
from airflow_zernel.backends.kubernetes.common.log_tasks import LogTasks
from airflow_zernel.backends.kubernetes.common.strategy import JobPods
from airflow_zernel.backends.kubernetes.common.wakeup import Wakeup
from airflow_zernel.backends.kubernetes.manifests.companions import Companions
from airflow_zernel.backends.kubernetes.manifests.job import ManifestJob
from airflow_zernel.backends.kubernetes.manifests.lifecycle import JobLifecycle
from airflow_zernel.backends.kubernetes.manifests.tracker import ManifestTracker
from airflow_zernel.core import documents
from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Record
from airflow_zernel.core.shipping.bundle import Bundle


class ManifestStrategy:
    """The `Strategy` for a job that the user wrote. Only `check` and `stage` need `companions`."""

    def __init__(self, namespace: str, companions: Sequence[Object]) -> None:
        self._namespace, self._companions = namespace, tuple(companions)

    def plan(self, record: Record) -> str:
        job = self._job(record)
        notes = "".join(f"# Beside it: the {each.kind} {each.name}.\n" for each in job.manifest.companions)
        return notes + documents.dump([job.body(record.phase_since)])

    async def check(self, client: ApiClient, record: Record, log: Log) -> None:
        job = self._job(record)
        lifecycle = JobLifecycle(client, job)
        queues.require_local(job.manifest.job)
        await lifecycle.require_permissions()
        await Companions(client, job).prepare(self._companions)
        try:
            admitted = await lifecycle.dry_run(log)
        except BadSpec:
            if not self._companions:  # It may need them, as a TrainJob needs its runtime. Then only `start` can tell.
                raise
        else:
            queues.require_local(admitted)

    async def stage(self, client: ApiClient, record: Record, owner: Object, bundle: Bundle | None, log: Log) -> None:
        await Companions(client, self._job(record)).join(self._companions, owner, log)

    async def start(
        self, client: ApiClient, record: Record, owner: Object, secrets: Mapping[str, str], token: str
    ) -> None:
        await JobLifecycle(client, self._job(record)).create(owner)

    async def tracker(
        self, client: ApiClient, record: Record, wakeup: Wakeup, logs: LogTasks | None
    ) -> ManifestTracker:
        job = self._job(record)
        api_version, kind = job.manifest.job["apiVersion"], job.manifest.job["kind"]
        if not (resource := await discover(client, api_version, kind)):
            raise Refused(f"The cluster no longer has the kind {kind} of {api_version}.")
        return ManifestTracker(client, job, resource, wakeup, logs)

    async def stop(self, client: ApiClient, record: Record) -> None:
        job = self._job(record)
        await JobLifecycle(client, job).stop()
        # Do it now, since the caller may be about to die. A refusal must not cost the verdict, and `remove` reports it.
        with suppress(Rejected):
            await Companions(client, job).leave()

    async def remove(self, client: ApiClient, record: Record, *, keep_code: bool) -> None:
        job = self._job(record)
        await JobLifecycle(client, job).remove()
        await Companions(client, job).leave()

    async def set_priority(self, client: ApiClient, record: Record, priority_class: str) -> None:
        title = self._job(record).title
        raise Refused(f"Job {record.slot} runs a manifest, which sets its own priority. Edit the {title} itself.")

    async def job_pods(self, client: ApiClient, record: Record) -> JobPods:
        """The controller decides how many pods there are, and whether it replaces one."""
        pods = await client.list(PODS, self._namespace, self._job(record).pod_selectors[0])
        return JobPods(pods, expected=1, may_be_replaced=True)

    def _job(self, record: Record) -> ManifestJob:
        assert record.spec.manifest
        return ManifestJob(record, record.spec.manifest, self._namespace)
