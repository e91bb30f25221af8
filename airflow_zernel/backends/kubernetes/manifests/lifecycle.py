"""Create, stop and delete the object of a manifest's job. Only one that has our labels is ever deleted."""

from __future__ import annotations

import time
from contextlib import suppress

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Forbidden, Rejected
from airflow_zernel.backends.kubernetes.api.discovery import discover, require_permissions
from airflow_zernel.backends.kubernetes.api.resources import CONFIG_MAPS, POD_LOGS, PODS, Object, Resource, dig
from airflow_zernel.backends.kubernetes.common import queues, stopping
from airflow_zernel.backends.kubernetes.common.pods import is_alive
from airflow_zernel.backends.kubernetes.common.wait_reasons import stop_wait_reason
from airflow_zernel.backends.kubernetes.manifests import objects
from airflow_zernel.backends.kubernetes.manifests.job import DEADLINE, ManifestJob
from airflow_zernel.backends.kubernetes.manifests.kinds import POD
from airflow_zernel.core.errors import Conflict, Refused, Unreachable
from airflow_zernel.core.log import Log, NoLog


class JobLifecycle:
    """The requests that check, create, stop and delete one manifest's job object."""

    def __init__(self, client: ApiClient, job: ManifestJob) -> None:
        self._client, self._job, self._namespace = client, job, job.namespace

    async def require_permissions(self) -> None:
        """Check the permissions whose lack would show only after the job has started."""
        resource = await objects.resource_of(self._client, self._job.manifest.job)
        needs = [(verb, resource) for verb in ("get", "list", "watch", "delete")]
        needs += [("list", PODS), ("watch", PODS), ("get", POD_LOGS), ("update", CONFIG_MAPS)]
        await require_permissions(self._client, self._namespace, needs)

    async def dry_run(self, log: Log) -> Object | None:
        """Return the job as it would be stored, if the cluster can tell."""
        job, resource = self._job, await objects.resource_of(self._client, self._job.manifest.job)
        if job.manifest.keeps_name:
            log.info(f"The {job.title} keeps its name, so only one of it can exist in the namespace at a time.")
        if job.dropped_field:
            log.info(f"{job.dropped_field} is left out, so that Airflow sees the job's end. Use cleanup= instead.")
        with objects.as_bad_spec(job.manifest.job), suppress(Conflict):
            admitted = await self._post(resource, [], log, dry_run=True)
            _warn_if_unqueued(job, admitted, log)
            return admitted
        return None

    async def create(self, owner: Object) -> None:
        job, resource = self._job, await objects.resource_of(self._client, self._job.manifest.job)
        while not (found := await self._client.get(resource, self._namespace, job.name)):
            with objects.as_bad_spec(job.manifest.job), suppress(Conflict):
                queues.require_local(await self._post(resource, [owner], NoLog()))  # `dry_run` has given the warnings.
                return
        if not job.owns(found):
            objects.raise_if_being_deleted(found, job.record.spec.start_timeout)
            raise Refused(
                f"There is a {job.title} in the namespace {self._namespace} already, which is not this task's. "
                "Delete it, or give each run's job its own name, with a template or with keep_name=False."
            )

    async def stop(self) -> None:
        """Delete the job. If it has ended, delete only the pods that still run, so that the rest can be looked at."""
        resource, found = await self._find()
        if resource and not found:
            await self._stop_leftovers(resource)
        if not (resource and found and self._job.owns(found)):
            return
        if self._job.rules.outcome(found):
            survivors = await self._live_pods(found)
            with suppress(Forbidden):  # Deleting the job does it too.
                if not (survivors and self._job.rules.replaces_pods):
                    for pod in survivors:
                        await self._delete(PODS, pod)
                    return
        await self._delete(resource, found)

    async def remove(self) -> None:
        """Delete the job, and raise `Unreachable` until its pods have stopped, since the next job may start then."""
        resource, found = await self._find()
        if resource and found and self._job.owns(found):
            await self._delete(resource, found)
        if pods := await self._live_pods(found):
            why = stop_wait_reason(self._job.title, found, pods, is_settled=False)
            raise Unreachable(why or f"The pods of the {self._job.title} have not all stopped yet.")

    async def _stop_leftovers(self, resource: Resource) -> None:
        """Stop what may run on after someone else has deleted the job object."""
        if resource.kind in stopping.KINDS_WITH_A_JOBSET:
            await stopping.stop_jobs_of_jobset(self._client, self._namespace, self._job.name)
        if self._job.rules.templates:  # Only those pods have our labels.
            await stopping.delete_orphans(self._client, self._namespace, self._job.pod_selectors[0])

    async def _post(self, resource: Resource, owners: list[Object], log: Log, *, dry_run: bool = False) -> Object:
        async def post(*, with_deadline: bool) -> Object:
            body = self._job.body(time.time(), with_deadline=with_deadline)
            body["metadata"]["ownerReferences"] = [*(body["metadata"].get("ownerReferences") or ()), *owners]
            return await self._client.create(resource, self._namespace, body, dry_run=dry_run)

        try:
            return await post(with_deadline=True)
        except Rejected as error:
            if not ("unknown field" in str(error) and DEADLINE in str(error)):
                raise
        log.warning(f"This cluster's {resource.kind} has no {DEADLINE}, so only Airflow enforces its time limits.")
        return await post(with_deadline=False)

    async def _find(self) -> tuple[Resource | None, Object | None]:
        written = self._job.manifest.job
        resource = await discover(self._client, written["apiVersion"], written["kind"])
        found = await self._client.get(resource, self._namespace, self._job.name) if resource else None
        return resource, found

    async def _live_pods(self, named: Object | None) -> list[Object]:
        """`named` is the object that has the job's name now."""
        selectors = self._job.pod_selectors
        if self._job.rules.pods and named and not self._job.owns(named):
            selectors = selectors[:-1]  # The pods that go by that name are someone else's.
        pods = [pod for selector in selectors for pod in await self._client.list(PODS, self._namespace, selector)]
        return [pod for pod in pods if is_alive(pod)]

    async def _delete(self, resource: Resource, found: Object) -> None:
        await stopping.delete_job(
            self._client, resource, self._namespace, found["metadata"]["name"], found["metadata"]["uid"]
        )


def _warn_if_unqueued(job: ManifestJob, admitted: Object, log: Log) -> None:
    is_held = dig(admitted, "spec", "schedulingGates") if job.rules is POD else queues.is_suspended(admitted)
    if queues.KUEUE_QUEUE in admitted["metadata"]["labels"] and not is_held:
        log.warning(queues.unqueued_warning(job.rules.name, job.namespace))
