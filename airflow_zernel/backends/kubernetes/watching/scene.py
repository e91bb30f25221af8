"""From all that is known of a generation to a snapshot. Agents and pods are judged, and the job object hardly."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from airflow_zernel.backends.kubernetes import queues
from airflow_zernel.backends.kubernetes.api.resources import POD_GROUPS, Object, condition, dig
from airflow_zernel.backends.kubernetes.building.kinds import Kind
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.backends.kubernetes.watching.runs import Run
from airflow_zernel.core.facts import Fault, Node, Presence, Snapshot
from airflow_zernel.core.record import Stop

LIVE: tuple[Presence, ...] = ("up", "unreachable", "starting", "queued")


@dataclass
class Scene:
    kind: Kind
    job: Object | None  # None if it is not there, yet or any more
    is_gone: bool
    runs: dict[int, list[Run]]  # by node, oldest first
    stop: Stop | None = None  # as it was recorded when the job object went
    helpers: list[Object] = field(default_factory=list)  # pods that are not nodes
    events: list[Object] = field(default_factory=list)  # oldest first
    queued_as: list[Object] = field(default_factory=list)  # Kueue's workloads and Volcano's pod groups
    is_reading: bool = False  # the log of a container that ran before the agent has not been read to its end
    is_settled: bool = False  # it has been waiting for long enough that the controllers' caches have caught up

    def snapshot(self) -> Snapshot:
        nodes = tuple(self._node(index) for index in range(self.kind.record.spec.nodes))
        if all(node.status and node.status.get("state") == "succeeded" for node in nodes):
            return Snapshot(nodes)
        if self.is_deleted:
            return Snapshot(nodes, fault=self._deletion_fault())
        is_waiting = any(node.presence in ("queued", "starting") and not node.status for node in nodes)
        fault = self._suspension_fault() or (self._start_fault() if is_waiting else None)
        return Snapshot(nodes, next(self._reasons(), None) if is_waiting and not fault else None, fault)

    @cached_property
    def absent(self) -> list[int]:
        return [index for index in range(self.kind.record.spec.nodes) if index not in self.runs]

    @cached_property
    def is_suspended(self) -> bool:
        return queues.is_suspended(self.job)

    @cached_property
    def has_begun(self) -> bool:
        """Some agent has run, though perhaps before this watch began."""
        return any(run.started for run in self._all_runs) or bool(self._unseen)

    @cached_property
    def is_concluded(self) -> bool:
        """The controller has seen the end of at least one pod."""
        return bool(self._has_succeeded or condition(self.job, "Failed") or dig(self.job, "status", "failedIndexes"))

    @cached_property
    def _all_runs(self) -> list[Run]:
        return [run for runs in self.runs.values() for run in runs]

    @cached_property
    def _has_succeeded(self) -> bool:
        """Node 0 exits 0 only if every rank of every node has, so this much of a controller's word is true."""
        return condition(self.job, self.kind.success) is not None

    @cached_property
    def is_deleted(self) -> bool:
        return self.is_gone or bool(dig(self.job, "metadata", "deletionTimestamp"))

    @cached_property
    def _unseen(self) -> set[int]:
        """Nodes that had a pod which ran, and went while nobody watched."""
        record, known = self.kind.record, {run.output.stream for run in self._all_runs}
        streams = [stream.split("/") for stream in record.cursor.keys() - known]
        return {int(parts[0]) for parts in streams if len(parts) == 2} | set(
            self.absent if record.phase == "running" else ()
        )

    @cached_property
    def _vouched_for(self) -> set[int]:
        """Nodes whose agents have been heard by their peers. A short job can end before a kubelet reports its start."""
        statuses = [run.status for run in self._all_runs if run.status]
        if any(status.get("ran") or status.get("state") in ("running", "succeeded") for status in statuses):
            return set(self.runs)
        return {status["ending"]["node"] for status in statuses if "ending" in status}

    @cached_property
    def _is_swept(self) -> bool:
        """The controller is deleting the peers of a pod that failed, and that is no preemption."""
        failed = (run for run in self._all_runs if not run.is_deleted)
        return self.kind.meddles and any(
            run.state == "failed" or dig(run.verdict, "state") == "failed" for run in failed
        )

    def _node(self, index: int) -> Node:
        runs = self.runs.get(index, [])
        first = next((run for run in runs if run.started), runs[-1] if runs else None)
        if not first:
            if self._has_succeeded:
                return Node(index, "ended", status={"state": "succeeded", "node": index, "cut": True})
            return Node(index, self._presence(index, []), fault=self._node_fault(index, None))
        presence = "ended" if first.state == "succeeded" else self._presence(index, runs)
        host = first.pod["spec"].get("nodeName")
        return Node(index, presence, host, first.name, first.status, self._node_fault(index, first))

    def _presence(self, index: int, runs: list[Run]) -> Presence:
        presences = {run.presence for run in runs}
        if presences == {"starting"} and index in self._vouched_for:
            return "up"
        if live := next((presence for presence in LIVE if presence in presences), None):
            return live
        is_explained = self._is_swept or (self.is_gone and self.kind.record.stop is not None)
        went_unreported = index in self._vouched_for and not any(run.started for run in runs)
        if "vanished" in presences or went_unreported or (index in self._unseen and not is_explained):
            return "vanished"
        # As long as the job object is there, its controller may make another pod or restart this one.
        may_return = (
            not runs
            or self.kind.meddles
            or self.is_suspended
            or any(run.is_deleted or run.is_signalled for run in runs)
        )
        if self.is_deleted or not may_return:
            return "ended"
        return "queued" if self._is_held else "starting"

    @cached_property
    def _is_held(self) -> bool:
        """Something other than a slow controller is why there is no pod."""
        if self.job is None or self.is_suspended or not self.is_settled or self._volcano_reason:
            return True
        has_no_place = any(not pod["spec"].get("nodeName") for pod in self.helpers)
        return has_no_place or "exceeded quota" in (trouble.creation_problem(self.events) or "")

    @cached_property
    def _workloads(self) -> list[Object]:
        return [each for each in self.queued_as if each["kind"] != POD_GROUPS.kind]

    @cached_property
    def _volcano_reason(self) -> str | None:
        for group in (each for each in self.queued_as if each["kind"] == POD_GROUPS.kind):
            if reason := queues.volcano_reason([group], self.events):
                return f"Volcano has not admitted the job to the queue {dig(group, 'spec', 'queue')}: {reason}"
        return None

    def _node_fault(self, index: int, run: Run | None) -> Fault | None:
        if run and (run.fault or run.state == "succeeded"):
            return run.fault
        if self.is_deleted or self.is_suspended or self._is_swept:
            return None
        if run and run.is_deleted:
            return Fault("preempted", f"Pod {run.name} was deleted.")
        if index in self._unseen:
            return Fault("preempted", f"The pod of node {index} went while Airflow was not watching.")
        return self._pod_fault(run.pod) if run and not run.started else None

    def _pod_fault(self, pod: Object, *, is_helper: bool = False) -> Fault | None:
        if fault := trouble.start_fault(pod, self.events) or (self.is_settled and trouble.missing_claim(pod)):
            return fault
        # An initializer's runtime may allow it more attempts, and then the job object tells when they are over.
        has_failed = condition(self.job, "Failed") if is_helper else True
        return trouble.setup_fault(pod) if has_failed and not self.is_reading else None

    def _deletion_fault(self) -> Fault | None:
        """None if the deletion was our own way of stopping a job that had failed."""
        if not self.stop:
            return Fault("cancelled", f"Someone deleted the {self.kind.resource.kind} {self.kind.name}.")
        return Fault("cancelled", self.stop.diagnosis.message) if self.stop.diagnosis.cause == "cancelled" else None

    def _suspension_fault(self) -> Fault | None:
        what = f"{self.kind.resource.kind} {self.kind.name}"
        if self.is_suspended and self.has_begun:
            why = queues.kueue_eviction(self._workloads)
            return Fault("preempted", f"The {what} was suspended" + (f": {why}" if why else "."))
        return None

    def _start_fault(self) -> Fault | None:
        if fault := next(filter(None, (self._pod_fault(pod, is_helper=True) for pod in self.helpers)), None):
            return fault
        if not self.absent or self.is_suspended or self.is_reading:
            return None
        if self.is_concluded and not any(run.is_over for run in self._all_runs) and not self._unseen:
            return self._controller_fault()
        fault = trouble.creation_fault(trouble.creation_problem(self.events) or "")
        # A job that has trained already waits for its quota to come back, rather than lose its try.
        is_patient = fault and fault.cause == "unschedulable" and self.kind.record.restarts
        return None if is_patient or not self.is_settled else fault

    def _controller_fault(self) -> Fault:
        failed = condition(self.job, "Failed") or {}
        reason, said = failed.get("reason", ""), f"{failed.get('reason')}: {failed.get('message')}"
        if reason == "DeadlineExceeded":
            return Fault("timeout", f"The {self.kind.resource.kind} passed its deadline.")
        if "Validation" in reason or "NotSupported" in reason:
            return Fault("bad_spec", f"The {self.kind.resource.kind} was turned down. {said}")
        if self.kind.meddles:
            return Fault("unknown", f"The {self.kind.resource.kind} failed, and its pods are gone. {said}")
        return Fault("preempted", f"The pod of node {self.absent[0]} was deleted before it ran.")

    def _reasons(self) -> Iterator[str]:
        """Why the job is waiting, the most telling first."""
        kind = self.kind.resource.kind
        if self.job is None:
            return
        if self.is_suspended and (reason := queues.kueue_reason(self._workloads)):
            yield f"Kueue has not admitted the job: {reason}"
        if self._volcano_reason:
            yield self._volcano_reason
        pods = [*self.helpers, *(run.pod for run in self._all_runs if not run.started and not run.is_over)]
        yield from (
            f"A pod has no node: {why}" for pod in pods if (why := trouble.scheduling_problem(pod, self.events))
        )
        if not self.is_settled:
            return  # The rest holds for a moment at every start.
        if self.is_suspended:
            is_queued = queues.KUEUE_QUEUE in self.job["metadata"]["labels"]
            yield "Kueue has not admitted the job." if is_queued else f"The {kind} is suspended."
        for pod in pods:
            yield from trouble.start_problems(pod, self.events)
        if busy := [pod["metadata"]["name"] for pod in self.helpers if dig(pod, "status", "phase") != "Succeeded"]:
            yield f"The runtime's initializers have not finished: {', '.join(busy)}."
        if self.absent and (problem := trouble.creation_problem(self.events)):
            yield f"The job's pods cannot be created: {problem}"
        if self.absent:
            yield f"The {kind} has no pods yet. If this lasts, check that {self.kind.controller} is running."
        for spec in (pod["spec"] for pod in pods if not pod["spec"].get("nodeName")):
            gates = ", ".join(gate["name"] for gate in spec.get("schedulingGates", ()))
            yield (
                f"A pod is held by {gates}."
                if gates
                else f"The scheduler {spec['schedulerName']} has not placed a pod."
            )
