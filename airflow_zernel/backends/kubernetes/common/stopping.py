"""Delete a job object so that its pods stop, even if a finalizer holds it or its controller is down.

The Role may not delete pods, so the cluster's garbage collector does it. That acts only once the pods' owner is gone,
or is deleted in the foreground.
"""

from __future__ import annotations

from contextlib import suppress

from airflow_zernel.backends.kubernetes.api.client import Client, Rejected, ServerError
from airflow_zernel.backends.kubernetes.api.resources import JOBS, TRAIN_JOBS, Object, Resource, dig
from airflow_zernel.core.errors import Conflict

JOBSET_NAME = "jobset.sigs.k8s.io/jobset-name"  # a label of a JobSet's Jobs and pods
FOREGROUND = "foregroundDeletion"


def finalizers(item: Object | None) -> list[str]:
    """Return the finalizers of other programs. The garbage collector's own goes by itself."""
    return [name for name in dig(item, "metadata", "finalizers") or () if name != FOREGROUND]


async def delete_job(client: Client, resource: Resource, namespace: str, name: str, uid: str | None = None) -> None:
    """Delete the job object, and do not wait for its pods. With `uid`, leave another object of that name alone."""
    with suppress(Conflict):
        held = await client.delete(resource, namespace, name, uid=uid)
        if held and finalizers(held):
            await _stop_pods_of_held_job(client, resource, held)
        if resource.kind in (TRAIN_JOBS.kind, "JobSet"):
            await stop_jobs_of_jobset(client, namespace, name)


async def stop_jobs_of_jobset(client: Client, namespace: str, jobset: str) -> None:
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


async def _stop_pods_of_held_job(client: Client, resource: Resource, held: Object) -> None:
    namespace, name, uid = (held["metadata"][field] for field in ("namespace", "name", "uid"))
    if resource.kind != TRAIN_JOBS.kind:
        await client.delete(resource, namespace, name, uid=uid, propagation="Foreground")
        return
    # Trainer goes on serving a deleted TrainJob, so after a foreground deletion it would start the pods again.
    with suppress(Rejected, ServerError):  # If Trainer is down, so is its webhook. The JobSet's Jobs are stopped next.
        await client.patch(resource, namespace, name, {"metadata": {"uid": uid}, "spec": {"suspend": True}})
