"""Read a pod's state: its containers, and whether its processes may be running."""

from __future__ import annotations

import time

from airflow_zernel.backends.kubernetes.api.resources import Object, dig, is_deleted, unix_time

# A kubelet that is up reports a deleted pod's end within this many seconds of its grace period.
KUBELET_DELAY = 15


def container_statuses(pod: Object) -> list[Object]:
    """Return the statuses of all of a pod's containers, in the order in which they start."""
    return [
        each for field in ("initContainerStatuses", "containerStatuses") for each in dig(pod, "status", field) or ()
    ]


def sidecar_names(pod: Object) -> set[str]:
    """Return the init containers that go on running beside the main ones."""
    return {each["name"] for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy")}


def last_end(container_status: Object) -> Object | None:
    """Return the newest `terminated` state of a container."""
    end: Object | None = dig(container_status, "state", "terminated")
    return end or dig(container_status, "lastState", "terminated")


def is_alive(pod: Object) -> bool:
    """Whether its processes may be running, or may still start. A deleted pod never gets a node."""
    never_starts = is_deleted(pod) and not pod["spec"].get("nodeName")
    return not (never_starts or dig(pod, "status", "phase") in ("Succeeded", "Failed"))


def overdue_stop(pod: Object) -> str | None:
    """If a deleted pod should have stopped by now, return a clause that says so, and what a person can do."""
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    grace_ends = unix_time(pod["metadata"].get("deletionTimestamp"))
    if not (grace_ends and is_alive(pod) and time.time() > grace_ends + KUBELET_DELAY):
        return None
    return (
        f"its node {pod['spec']['nodeName']} has not confirmed that it stopped. If that node is off for good, run: "
        f"kubectl delete pod {name} -n {namespace} --force"
    )
