"""What is known of one pod of a job. A controller may delete a pod that failed, so its failure is remembered here."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from airflow_zernel.backends.kubernetes.api.resources import Object, condition, dig
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.core.facts import Fault, Presence

SIGNALLED = (137, 143)


class Failure(NamedTuple):
    """A container that exited with an error, and had not been told to stop."""

    at: float
    container: str
    end: Object  # its `terminated` state


@dataclass
class Member:
    index: int
    pod: Object
    gone: bool = False
    failure: Failure | None = None  # the latest
    tail: list[str] = field(default_factory=list)  # of the container that failed

    def update(self, pod: Object, *, gone: bool) -> None:
        self.pod, self.gone = pod, gone
        sidecars = {each["name"] for each in pod["spec"].get("initContainers", ()) if each.get("restartPolicy")}
        ends = ((each["name"], last_end(each)) for each in trouble.containers(pod) if each["name"] not in sidecars)
        failures = [
            Failure(seconds(end.get("finishedAt")) or 0, name, end) for name, end in ends if end and self._is_own(end)
        ]
        if self.phase == "Succeeded":
            self.failure = None
        elif failures:
            self.failure = min(failures, key=lambda failure: failure.at)

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def host(self) -> str | None:
        host: str | None = self.pod["spec"].get("nodeName")
        return host

    @property
    def phase(self) -> str | None:
        phase: str | None = dig(self.pod, "status", "phase")
        return phase

    @property
    def is_over(self) -> bool:
        return self.gone or self.phase in ("Succeeded", "Failed")

    @property
    def is_deleted(self) -> bool:
        return self.gone or "deletionTimestamp" in self.pod["metadata"]

    @property
    def presence(self) -> Presence:
        if self.is_over:
            return "vanished" if self.phase == "Running" and any(self._states("running")) else "ended"
        return "up" if self.began else "starting" if self.host else "queued"

    @property
    def placed(self) -> float | None:
        return seconds(dig(self.pod, "status", "startTime"))

    @property
    def began(self) -> float | None:
        states = (*self._states("running"), *self._states("terminated"), *self._states("terminated", "lastState"))
        return min(filter(None, (seconds(state.get("startedAt")) for state in states)), default=None)

    @property
    def ended(self) -> float | None:
        return max(filter(None, (seconds(end.get("finishedAt")) for end in self._states("terminated"))), default=None)

    @property
    def disturbance(self) -> tuple[float, Fault] | None:
        """When, and how, the cluster or a person ended the pod."""
        target = dig(condition(self.pod, "DisruptionTarget"), "lastTransitionTime")
        at = seconds(target) or self._deleted_at or self.ended or 0
        if fault := trouble.disruption(self.pod):
            return at, fault
        if self.is_deleted and (self.ended or at) >= at and not (self.failure and self.phase == "Failed"):
            return at, Fault("preempted", f"Pod {self.name} was deleted.")
        return None

    @property
    def _deleted_at(self) -> float | None:
        """A `deletionTimestamp` is the end of the grace period."""
        metadata = self.pod["metadata"]
        due = seconds(metadata.get("deletionTimestamp"))
        return due and due - metadata.get("deletionGracePeriodSeconds", 0)

    def _is_own(self, end: Object) -> bool:
        if not end["exitCode"] or end.get("reason") == "ContainerStatusUnknown" or trouble.disruption(self.pod):
            return False
        if not self.is_deleted or end.get("reason") == "OOMKilled":
            return True
        return end["exitCode"] not in SIGNALLED and (seconds(end.get("finishedAt")) or 0) <= (self._deleted_at or 0)

    def _states(self, name: str, which: str = "state") -> list[Object]:
        containers = dig(self.pod, "status", "containerStatuses") or ()
        return [state for each in containers if (state := dig(each, which, name))]


def last_end(container: Object) -> Object | None:
    end: Object | None = dig(container, "state", "terminated") or dig(container, "lastState", "terminated")
    return end


def seconds(stamp: str | None) -> float | None:
    """A container that could not start has 1970 for a start, and so None."""
    return (datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp() or None) if stamp else None
