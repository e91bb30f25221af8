"""From a manifest's job and its pods to a snapshot. The controller says whether it failed, and the pods say why.

The core takes any node's end for the job's, while a controller may retry a pod. So a pod that is over is left out
until the job is over too. From then on the pods that still run are left out: they are stopped after the verdict.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from airflow_zernel.agent.protocol import State, Status
from airflow_zernel.backends.kubernetes import queues
from airflow_zernel.backends.kubernetes.api.resources import Object, dig
from airflow_zernel.backends.kubernetes.manifests.job import ManifestJob
from airflow_zernel.backends.kubernetes.manifests.kinds import POD, Outcome, is_suspended
from airflow_zernel.backends.kubernetes.manifests.members import Member, seconds
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.core.facts import Fault, Node, Snapshot

# Trouble that came this long before the last failure is taken to be trouble that the controller got over.
RECENT = 120
MOST_CULPRITS = 16


@dataclass
class Scene:
    job: ManifestJob
    found: Object | None  # the job's object, as it was last seen
    members: list[Member]
    now: float
    has_run: bool = False  # by an earlier snapshot, or the record
    is_settled: bool = False  # it has been watched for long enough that the controllers have had their say
    events: list[Object] = field(default_factory=list)  # oldest first
    workloads: list[Object] = field(default_factory=list)
    pod_groups: list[Object] = field(default_factory=list)

    def active(self) -> Snapshot:
        state: State = "running" if self.is_running else "preparing"
        nodes = tuple(self._node(each, state if each.presence == "up" else None) for each in self._live)
        if self.is_running and not any(node.status for node in nodes):
            nodes = (*nodes, Node(len(self.members), "starting", status=self._status(state)))
        fault = self._overdue() or self._start_fault()
        return Snapshot(nodes or (Node(0, "queued"),), None if fault else next(self._reasons(), None), fault)

    def deleted(self) -> Snapshot:
        nodes = tuple(self._node(each, "stopped" if each.is_over else "stopping") for each in self.members)
        return Snapshot(nodes or (Node(0, "ended"),), fault=self._deletion_fault())

    def concluded(self, outcome: Outcome) -> Snapshot:
        fault = self._failure_fault(outcome) if outcome.state == "failed" else None
        culprits = self.culprits if outcome.state == "failed" and not fault else []
        state: State = "succeeded" if outcome.state == "succeeded" else "stopped"
        others = (each for each in self.members if each.is_over and each not in culprits)
        nodes = [*map(self._failed_node, culprits), *(self._node(each, state) for each in others)]
        ended = tuple(replace(node, presence="ended") for node in nodes)
        return Snapshot(ended or (Node(0, "ended", status=self._status(state)),), fault=fault)

    @cached_property
    def is_running(self) -> bool:
        """All of its pods are up, or one has done its work. The rest of a job's pods may come later."""
        if self.has_run or any(each.phase == "Succeeded" and not each.is_deleted for each in self.members):
            return True
        return bool(self._live) and all(each.presence == "up" for each in self._live)

    @cached_property
    def is_waiting(self) -> bool:
        has_all = len(self.members) >= self.job.record.spec.nodes
        return not (self._live and has_all) or any(each.presence != "up" or each.is_deleted for each in self._live)

    @cached_property
    def culprits(self) -> list[Member]:
        """The pods whose failures ended the job, the first first."""
        failed = sorted((each.failure.at, each.index, each) for each in self.members if each.failure)
        return [each for at, _, each in failed if at >= failed[-1][0] - RECENT][:MOST_CULPRITS]

    @property
    def next_limit(self) -> float | None:
        """When a limit that only this side keeps will pass."""
        spec = self.job.record.spec
        if self.is_running:
            began = [at for each in self.members if not each.gone and (at := each.began)]
            return min(began) + spec.run_timeout if began and spec.run_timeout else None
        created = seconds(dig(self.found, "metadata", "creationTimestamp"))
        return created + spec.start_timeout if created and self._is_ignored else None

    @cached_property
    def _live(self) -> list[Member]:
        return [each for each in self.members if not each.is_over]

    @cached_property
    def _is_ignored(self) -> bool:
        found = self.found or {}
        return not (self.members or found.get("status") or is_suspended(found) or self.pod_groups)

    def _node(self, member: Member, state: State | None) -> Node:
        return Node(member.index, member.presence, member.host, member.name, self._status(state) if state else None)

    def _status(self, state: State) -> Status:
        return {"state": state, **({"age": self._clocks["age"]} if state == "preparing" else self._clocks)}

    @cached_property
    def _clocks(self) -> Status:
        is_over = not self._live or (self.found and self.job.kind.outcome(self.found))
        end = max(filter(None, (each.ended for each in self.members if is_over)), default=self.now)
        began = min(filter(None, (each.began for each in self.members)), default=end)
        placed = min(filter(None, (each.placed for each in self.members)), default=end)
        return {"age": max(end - placed, 0), "ran": max(end - began, 0)}

    def _failed_node(self, member: Member) -> Node:
        assert member.failure
        end, status = member.failure.end, self._status("failed")
        tail = member.tail or end.get("message", "").splitlines()
        status["exits"] = [{"rank": None, "code": end["exitCode"], "told": False, "tail": tail}]
        status["oom_kills"] = int(end.get("reason") == "OOMKilled")
        return replace(self._node(member, None), status=status)

    def _failure_fault(self, outcome: Outcome) -> Fault | None:
        """None if the pods that failed are the explanation."""
        said, deadline = f"The {self.job.title} failed. {outcome.words}", self.job.record.deadline
        if "DeadlineExceeded" in said or "specified deadline" in said or (deadline and self.now >= deadline):
            return Fault("timeout", said, "Raise execution_timeout, run_timeout or the manifest's own deadline.")
        disturbances = sorted(filter(None, (each.disturbance for each in self.members)), key=lambda each: each[0])
        if self.culprits and (first := self.culprits[0].failure):
            # At the same second, a plain deletion is the controller's, which follows from the failure.
            before = [
                fault
                for at, fault in disturbances
                if first.at - RECENT <= at < first.at + (not fault.message.endswith("was deleted."))
            ]
            return replace(before[0], message=f"{before[0].message} {said}") if before else None
        if not disturbances:
            return Fault("bad_spec" if "Validation" in outcome.words else "unknown", said)
        fault = next(fault for at, fault in disturbances if at >= disturbances[-1][0] - RECENT)
        if self.job.kind is POD and not trouble.disruption(self.found or {}):
            return self._deletion_fault()
        return replace(fault, message=f"{fault.message} {said}")

    def _deletion_fault(self) -> Fault:
        if stop := self.job.record.stop:
            return Fault(stop.diagnosis.cause, stop.diagnosis.message, stop.diagnosis.advice)
        if self.job.kind is POD and self.found and (fault := trouble.disruption(self.found)):
            return fault
        if self.job.time_to_live and not self.job.dropped_field:
            message = f"The {self.job.title} was deleted, perhaps by its time to live, before Airflow saw how it ended."
            return Fault("cancelled", message, f"Raise {self.job.time_to_live}, or take it out.")
        return Fault("cancelled", f"Someone deleted the {self.job.title}.")

    def _overdue(self) -> Fault | None:
        spec, limit = self.job.record.spec, self.next_limit
        if not limit or self.now < limit:
            return None
        if self.is_running:
            return Fault("timeout", f"The job ran for longer than run_timeout ({spec.run_timeout:g} s).")
        why = trouble.creation_problem(self.events) or "Is its controller running?"
        return Fault(
            "timeout", f"The {self.job.title} got no pods within start_timeout ({spec.start_timeout:g} s). {why}"
        )

    def _start_fault(self) -> Fault | None:
        """A job that is at work may well do without one pod, so then it is left to its controller."""
        if self.has_run and any(each.presence == "up" for each in self._live):
            return None
        for pod in self._unstarted:
            if fault := trouble.start_fault(pod, self.events) or (self.is_settled and trouble.missing_claim(pod)):
                return _for_manifest(fault)
        if self.members or self.has_run or not self.is_settled or is_suspended(self.found or {}):
            return None
        fault = trouble.creation_fault(trouble.creation_problem(self.events) or "")
        return fault and _for_manifest(fault)

    @cached_property
    def _unstarted(self) -> list[Object]:
        return [each.pod for each in self._live if not (each.began or each.is_deleted)]

    def _reasons(self) -> Iterator[str]:
        """Why the job, or a part of it, is waiting, the most telling first."""
        if self.found is None:
            return
        is_held = is_suspended(self.found) or any(pod["spec"].get("schedulingGates") for pod in self._unstarted)
        if is_held and (why := queues.kueue_eviction(self.workloads) or queues.kueue_reason(self.workloads)):
            yield f"Kueue has not admitted the job: {why}"
        if why := queues.volcano_reason(self.pod_groups, self.events):
            yield f"Volcano has not admitted the job: {why}"
        for pod in self._unstarted:
            if why := trouble.scheduling_problem(pod, self.events):
                yield f"A pod has no node: {why}"
        if not self.is_settled:
            return  # The rest holds for a moment at every start.
        if is_held:
            yield f"The {self.job.kind.name} is suspended."
        for pod in self._unstarted:
            yield from trouble.start_problems(pod, self.events)
        if len(self.members) < self.job.record.spec.nodes and (why := trouble.creation_problem(self.events)):
            yield f"The job's pods cannot be created: {why}"
        if not (self.members or self.has_run):
            yield f"The {self.job.kind.name} exists, but has no pods. If this lasts, check that its controller runs."


def _for_manifest(fault: Fault) -> Fault:
    """The advice for the provider's own pods names arguments that this operator does not have."""
    if fault.cause == "image_pull":
        return replace(fault, advice="Check the image's name and tag, and imagePullSecrets for a private registry.")
    return replace(fault, advice="Mend the manifest.") if "pod_template" in fault.advice else fault
