"""Check that a queue or a priority class exists, and change a waiting job's priority."""

from __future__ import annotations

from contextlib import suppress

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Forbidden, NotFound
from airflow_zernel.backends.kubernetes.api.resources import (
    POD_GROUPS,
    PRIORITY_CLASSES,
    PYTORCH_JOBS,
    Object,
    Resource,
)
from airflow_zernel.backends.kubernetes.common.queues import KUEUE_PRIORITY, KUEUE_QUEUE, kueue_resource
from airflow_zernel.core.errors import BadSpec, Refused


async def require_named(
    client: ApiClient, resource: Resource | None, namespace: str, option: str, name: str | None
) -> None:
    """Raise `BadSpec` if the object is missing and we may look. A misspelt queue would keep a job waiting all day."""
    with suppress(Forbidden):
        if resource and name:
            known = [each["metadata"]["name"] for each in await client.list(resource, namespace, only_metadata=True)]
            if name not in known:
                there = ", ".join(known) or "none"
                raise BadSpec(f"{option}: there is no {resource.kind} {name!r}. Those that exist: {there}.")


async def require_priority(client: ApiClient, name: str, *, under_kueue: bool) -> None:
    """Raise `BadSpec` for a class that does not exist. Kueue would never admit the job, and Volcano ignores it."""
    classes: Resource | None = PRIORITY_CLASSES
    if under_kueue:
        classes = await kueue_resource(client, "WorkloadPriorityClass", "workloadpriorityclasses", namespaced=False)
    await require_named(client, classes, "", "priority_class", name)


async def set_priority(client: ApiClient, resource: Resource, job: Object, priority_class: str) -> None:
    """Change the job's priority. Its labels and pod group tell its queue, which the cluster may have chosen."""
    metadata = job["metadata"]
    where = metadata["namespace"], metadata["name"]
    if KUEUE_QUEUE in metadata["labels"]:
        await require_priority(client, priority_class, under_kueue=True)
        await client.patch(resource, *where, {"metadata": {"labels": {KUEUE_PRIORITY: priority_class}}})
        return
    await require_priority(client, priority_class, under_kueue=False)
    try:
        await client.patch(POD_GROUPS, *where, {"spec": {"priorityClassName": priority_class}})
    except NotFound:
        raise Refused(f"{where[1]} is in no Kueue or Volcano queue, and a pod's priority cannot be changed.") from None
    if resource == PYTORCH_JOBS:  # Its operator would put the group's old priority back.
        policy = {"schedulingPolicy": {"priorityClass": priority_class}}
        await client.patch(resource, *where, {"spec": {"runPolicy": policy}})
