"""Delete a job object so that its pods stop, even if a finalizer holds it or its controller is down.

The Role may not delete pods, so the cluster's garbage collector does it. That acts only once the pods' owner is gone,
or is deleted in the foreground.
"""

from __future__ import annotations

from contextlib import suppress

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Rejected, ServerError
from airflow_zernel.backends.kubernetes.api.resources import JOBS, PODS, TRAIN_JOBS, Object, Resource, dig, is_deleted
from airflow_zernel.backends.kubernetes.common.names import JOBSET_NAME
from airflow_zernel.core.errors import Conflict

KINDS_WITH_A_JOBSET = (TRAIN_JOBS.kind, "JobSet")  # which has their name
FOREGROUND = "foregroundDeletion"


def finalizers(item: Object | None) -> list[str]:
    """Return the finalizers of other programs. The garbage collector's own goes by itself."""
    return [name for name in dig(item, "metadata", "finalizers") or () if name != FOREGROUND]


async def delete_job(client: ApiClient, resource: Resource, namespace: str, name: str, uid: str | None = None) -> None:
    """Delete the job object, and do not wait for its pods. With `uid`, leave another object of that name alone."""
    with suppress(Conflict):
        held = await client.delete(resource, namespace, name, uid=uid)
        if held and finalizers(held) and resource != PODS:  # A deleted pod stops, whatever holds it.
            await _stop_pods_of_held_job(client, resource, held)
        if resource.kind in KINDS_WITH_A_JOBSET:
            await stop_jobs_of_jobset(client, namespace, name)


async def stop_jobs_of_jobset(client: ApiClient, namespace: str, jobset: str) -> None:
    """Stop the batch Jobs of a JobSet, which go on running if a finalizer holds them or anything above them.

    A Job that can go is scaled to zero and not deleted, since a JobSet that is still there would create it again.
    """
    with suppress(Rejected):  # A Role may leave out batch Jobs.
        for job in await client.list(JOBS, namespace, f"{JOBSET_NAME}={jobset}", only_metadata=True):
            name, uid = job["metadata"]["name"], job["metadata"]["uid"]
            with suppress(Rejected, Conflict, ServerError):
                if finalizers(job):
                    await client.delete(JOBS, namespace, name, uid=uid, propagation="Foreground")
                else:
                    await client.patch(JOBS, namespace, name, {"metadata": {"uid": uid}, "spec": {"parallelism": 0}})


async def delete_orphans(client: ApiClient, namespace: str, selector: str) -> None:
    """Delete the pods that `kubectl delete --cascade=orphan` has left. If we may not, the watch says what to do."""
    with suppress(Rejected):
        for pod in await client.list(PODS, namespace, selector, only_metadata=True):
            if not (pod["metadata"].get("ownerReferences") or is_deleted(pod)):
                await delete_job(client, PODS, namespace, pod["metadata"]["name"], pod["metadata"]["uid"])


async def _stop_pods_of_held_job(client: ApiClient, resource: Resource, held: Object) -> None:
    namespace, name, uid = (held["metadata"][field] for field in ("namespace", "name", "uid"))
    if resource.kind != TRAIN_JOBS.kind:
        await client.delete(resource, namespace, name, uid=uid, propagation="Foreground")
        return
    # Trainer goes on serving a deleted TrainJob, so after a foreground deletion it would start the pods again.
    with suppress(Rejected, ServerError):  # If Trainer is down, so is its webhook. The JobSet's Jobs are stopped next.
        await client.patch(resource, namespace, name, {"metadata": {"uid": uid}, "spec": {"suspend": True}})
