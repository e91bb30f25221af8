"""The sentences that say what a job waits for, as it starts and as it stops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from airflow_zernel.backends.kubernetes.api.resources import Object, dig, is_deleted
from airflow_zernel.backends.kubernetes.common import pod_faults, queues
from airflow_zernel.backends.kubernetes.common.explanations import Explanations
from airflow_zernel.backends.kubernetes.common.pods import is_alive, overdue_stop
from airflow_zernel.backends.kubernetes.common.stopping import finalizers


@dataclass(frozen=True)
class StartWait:
    """A job that has not started, or not all of it."""

    kind: str
    controller: str  # what creates its pods, in words
    job: Object
    explanations: Explanations
    unstarted: Sequence[Object]  # pods
    is_settled: bool  # The controllers have had time to act.
    lacks_pods: bool  # It has fewer than it needs.
    awaits_controller: bool  # Nothing shows that its controller will create those.
    initializers: Sequence[Object] = ()  # pods that have to finish first

    @property
    def reason(self) -> str | None:
        return next(self._reasons(), None)

    def _reasons(self) -> Iterator[str]:
        """Yield the most telling first."""
        events, workloads = self.explanations.events, self.explanations.workloads
        is_suspended = queues.is_suspended(self.job)
        is_held = is_suspended or any(pod["spec"].get("schedulingGates") for pod in self.unstarted)
        if is_held and (why := queues.kueue_eviction(workloads) or queues.kueue_reason(workloads)):
            yield f"Kueue has not admitted the job: {why}"
        if why := queues.volcano_reason(self.explanations.pod_groups, events):
            yield why
        for pod in self.unstarted:
            if why := pod_faults.scheduling_problem(pod, events):
                yield f"A pod has no node: {why}"
        if not self.is_settled:
            return  # The rest is true for a moment at every start.
        if is_suspended:
            is_queued = queues.KUEUE_QUEUE in self.job["metadata"]["labels"]
            yield "Kueue has not admitted the job." if is_queued else f"The {self.kind} is suspended."
        for pod in self.unstarted:
            yield from pod_faults.start_problems(pod, events)
        if busy := [pod["metadata"]["name"] for pod in self.initializers if dig(pod, "status", "phase") != "Succeeded"]:
            yield f"The runtime's initializers have not finished: {', '.join(busy)}."
        if self.lacks_pods and (why := pod_faults.creation_problem(events)):
            yield f"The job's pods cannot be created: {why}"
        if self.awaits_controller:
            yield f"The {self.kind} has no pods yet. If this lasts, check that {self.controller} is running."
        for spec in (pod["spec"] for pod in self.unstarted if not pod["spec"].get("nodeName")):
            if gates := ", ".join(gate["name"] for gate in spec.get("schedulingGates", ())):
                yield f"A pod is held by the scheduling gates {gates}."
            yield f"The scheduler {spec['schedulerName']} has not placed a pod."


def stop_wait_reason(title: str, job: Object | None, pods: Sequence[Object], *, is_settled: bool) -> str | None:
    """Say what is unusual about the stop of a deleted job, if anything. `job` is None once it is gone."""
    alive = [pod for pod in pods if is_alive(pod)]
    for pod in alive:
        if why := overdue_stop(pod):
            return f"Pod {pod['metadata']['name']} was deleted, but {why}"
    if is_settled and (untouched := next((pod["metadata"] for pod in alive if not is_deleted(pod)), None)):
        return (
            f"The {title} was deleted, but the cluster has not begun to stop pod {untouched['name']}. "
            f"If this lasts, run: kubectl delete pod {untouched['name']} -n {untouched['namespace']}"
        )
    if alive and (holders := finalizers(job)):
        return f"The pods of the {title} have to stop. The job object stays until {', '.join(holders)} releases it."
    return None
