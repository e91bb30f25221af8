"""Kueue and Volcano: their labels, and why they have not admitted a job."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_zernel.backends.kubernetes.api.client import ApiClient, NotFound
from airflow_zernel.backends.kubernetes.api.resources import (
    Object,
    Resource,
    condition,
    dig,
)
from airflow_zernel.core.errors import BadSpec

KUEUE = "kueue.x-k8s.io"
KUEUE_QUEUE = f"{KUEUE}/queue-name"
KUEUE_PRIORITY = f"{KUEUE}/priority-class"
KUEUE_JOB_UID = f"{KUEUE}/job-uid"
MULTI_KUEUE = f"{KUEUE}/multikueue"


def is_suspended(job: Object | None) -> bool:
    return bool(dig(job, "spec", "suspend") or dig(job, "spec", "runPolicy", "suspend"))


def unqueued_warning(kind: str, namespace: str) -> str:
    return (
        f"This cluster does not queue a {kind} in {namespace}, so the job starts at once, outside any quota. "
        "Is Kueue installed, with that kind in its integrations.frameworks?"
    )


def require_local(job: Object | None) -> None:
    """Refuse a job, as the cluster has admitted it, whose pods would run on another cluster."""
    if job and MULTI_KUEUE in (dig(job, "spec", "managedBy"), dig(job, "spec", "runPolicy", "managedBy")):
        queue = dig(job, "metadata", "labels", KUEUE_QUEUE)
        raise BadSpec(
            f"MultiKueue is not supported, and {f'the queue {queue}' if queue else 'managedBy'} hands the "
            f"{job['kind']} to it. Its pods would run on another cluster, without the task's ConfigMaps and Secrets, "
            "and out of Airflow's sight. Use a queue without MultiKueue, or a connection to a worker cluster."
        )


async def kueue_resource(client: ApiClient, kind: str, plural: str, *, namespaced: bool = True) -> Resource | None:
    """Return one of Kueue's resources in the version that the cluster prefers, or None if it has no Kueue."""
    try:
        group = await client.call("GET", f"/apis/{KUEUE}")
    except NotFound:
        return None
    return Resource(group["preferredVersion"]["groupVersion"], kind, plural, namespaced)


def kueue_reason(workloads: Iterable[Object]) -> str | None:
    for workload in workloads:
        if dig(workload, "spec", "active") is False:
            return f"its workload {workload['metadata']['name']} has been deactivated"
        if pending := condition(workload, "QuotaReserved", "False"):
            return str(pending["message"])
        for check in dig(workload, "status", "admissionChecks") or ():
            if check["state"] != "Ready":
                return f"admission check {check['name']} is {check['state']}. {check.get('message', '')}".strip()
    return None


def kueue_eviction(workloads: Iterable[Object]) -> str | None:
    return next((str(evicted["message"]) for each in workloads if (evicted := condition(each, "Evicted"))), None)


def volcano_reason(groups: Iterable[Object], events: Iterable[Object]) -> str | None:
    """Return a sentence if a pod group is pending. Only `events`, oldest first, tell of a queue's quota."""
    for group in groups:
        if dig(group, "status", "phase") in (None, "Pending"):
            about = (each for each in events if dig(each, "involvedObject", "uid") == group["metadata"]["uid"])
            quota = [each["message"] for each in about if each.get("type") == "Normal"]
            why = quota[-1] if quota else dig(condition(group, "Unschedulable"), "message")
            queue = dig(group, "spec", "queue") or "default"
            return f"Volcano has not admitted the job to the queue {queue}: {why or 'it has not been considered yet'}"
    return None
