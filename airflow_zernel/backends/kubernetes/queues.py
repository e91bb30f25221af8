"""Kueue and Volcano: how a job asks for a place in their queues, and why it is still waiting."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal

from kubernetes.utils.quantity import parse_quantity

from airflow_zernel.backends.kubernetes.api.client import Client, Forbidden, NotFound
from airflow_zernel.backends.kubernetes.api.resources import (
    POD_GROUPS,
    PRIORITY_CLASSES,
    PYTORCH_JOBS,
    Object,
    Resource,
    condition,
    dig,
)
from airflow_zernel.backends.kubernetes.building.options import Options
from airflow_zernel.core.errors import BadSpec, Refused

KUEUE = "kueue.x-k8s.io"
KUEUE_QUEUE = f"{KUEUE}/queue-name"
KUEUE_PRIORITY = f"{KUEUE}/priority-class"
KUEUE_JOB_UID = f"{KUEUE}/job-uid"
POD_SET_GROUP = f"{KUEUE}/podset-group-name"
VOLCANO_QUEUE = "scheduling.volcano.sh/queue-name"


def is_suspended(job: Object | None) -> bool:
    return bool(dig(job, "spec", "suspend") or dig(job, "spec", "runPolicy", "suspend"))


def job_labels(options: Options) -> dict[str, str]:
    if not options.kueue_queue:
        return {}
    labels = {KUEUE_QUEUE: options.kueue_queue, KUEUE_PRIORITY: options.priority_class}
    return {key: value for key, value in labels.items() if value}


async def kueue_resource(client: Client, kind: str, plural: str, *, namespaced: bool = True) -> Resource | None:
    """In the version that the cluster prefers. None if it has no Kueue."""
    try:
        group = await client.call("GET", f"/apis/{KUEUE}")
    except NotFound:
        return None
    return Resource(group["preferredVersion"]["groupVersion"], kind, plural, namespaced)


async def has_default_queue(client: Client, namespace: str) -> bool:
    """Kueue puts every job that names no queue in the one called `default`."""
    with suppress(Forbidden):
        if local := await kueue_resource(client, "LocalQueue", "localqueues"):
            found = await client.list(local, namespace, only_metadata=True)
            return any(each["metadata"]["name"] == "default" for each in found)
    return False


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


def pod_fields(options: Options, group: str) -> Object:
    if not options.volcano_queue:
        return {}
    annotations = {"scheduling.k8s.io/group-name": group, VOLCANO_QUEUE: options.volcano_queue}
    scheduler = dig(options.pod_template, "spec", "schedulerName") or "volcano"
    return {"metadata": {"annotations": annotations}, "spec": {"schedulerName": scheduler}}


def pod_group(options: Options, metadata: Object, pod: Object, nodes: int) -> Object | None:
    """No rank starts until every node has joined, so the gang is all of them."""
    if not options.volcano_queue:
        return None
    spec = {"queue": options.volcano_queue, "minMember": nodes, "minResources": _requests(pod["spec"], nodes)}
    if priority := pod["spec"].get("priorityClassName"):
        spec["priorityClassName"] = priority
    return POD_GROUPS.new(metadata, spec=spec)


def scheduling_policy(group: Object) -> Object:
    """The same wishes in the training operator's words. One that is set up for Volcano rewrites the group from them."""
    renamed = {"minMember": "minAvailable", "priorityClassName": "priorityClass"}
    return {renamed.get(key, key): value for key, value in group["spec"].items()}


def volcano_reason(groups: Iterable[Object], events: Iterable[Object]) -> str | None:
    """`events` are the job's, oldest first. A shortfall of a queue's quota is told nowhere else."""
    for group in groups:
        if dig(group, "status", "phase") in (None, "Pending"):
            about = [each for each in events if dig(each, "involvedObject", "uid") == group["metadata"]["uid"]]
            if quota := [each["message"] for each in about if each.get("type") == "Normal"]:
                return str(quota[-1])
            return str(dig(condition(group, "Unschedulable"), "message") or "it has not been considered yet")
    return None


async def require(client: Client, resource: Resource | None, namespace: str, option: str, name: str | None) -> None:
    """A misspelt queue would keep the job waiting for a day. Without the permission to look, that is how it shows."""
    with suppress(Forbidden):
        if resource and name:
            known = [each["metadata"]["name"] for each in await client.list(resource, namespace, only_metadata=True)]
            if name not in known:
                there = ", ".join(known) or "none"
                raise BadSpec(f"{option}: there is no {resource.kind} {name!r}. Those that exist: {there}.")


async def require_priority(client: Client, name: str, *, under_kueue: bool) -> None:
    """Neither scheduler refuses a class that does not exist: Kueue never admits the job, and Volcano ignores it."""
    classes: Resource | None = PRIORITY_CLASSES
    if under_kueue:
        classes = await kueue_resource(client, "WorkloadPriorityClass", "workloadpriorityclasses", namespaced=False)
    await require(client, classes, "", "priority_class", name)


async def set_priority(client: Client, resource: Resource, job: Object, priority_class: str) -> None:
    """By the job's own labels and pod group, since a cluster may have put it in a queue that the task does not name."""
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


def _requests(spec: Object, nodes: int) -> dict[str, str]:
    sidecars = [each for each in spec.get("initContainers", ()) if each.get("restartPolicy") == "Always"]
    totals: dict[str, Decimal] = {}
    for container in (*spec["containers"], *sidecars):
        asked = {**(dig(container, "resources", "limits") or {}), **(dig(container, "resources", "requests") or {})}
        for name, amount in asked.items():
            try:
                totals[name] = totals.get(name, Decimal()) + parse_quantity(amount) * nodes
            except ValueError:
                raise BadSpec(f"pod_template: {name} should be a quantity such as '64Gi' (got {amount!r}).") from None
    return {name: f"{total.normalize():f}" for name, total in totals.items()}
