"""One pod of a generation: the first run of its agent, which is the only one that counts, and its output."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import cast

from airflow_zernel.agent.protocol import ENDED, Status
from airflow_zernel.backends.kubernetes.api.logs import LogLine
from airflow_zernel.backends.kubernetes.api.resources import Object, condition, dig
from airflow_zernel.backends.kubernetes.watching import trouble
from airflow_zernel.core.facts import Fault, Lines, Presence, parse_event


class Output:
    """Turns one container's log into `Lines`.

    A position is two stamps: of the newest status, from which reading resumes so that a status comes at once,
    and of the newest line, up to which text without numbers is not repeated.
    """

    def __init__(self, stream: str, node: int, position: str | None, *, tag: str | None = None) -> None:
        """With a `tag`, the container is not an agent, and all that it prints is text."""
        self.stream, self.node, self.tag = stream, node, tag
        self.status: Status | None = None
        self.is_read = False  # to its end, or as far as it ever will be
        self.since, _, self._logged = (position or "").partition(" ")

    @property
    def has_verdict(self) -> bool:
        return self.status is not None and self.status.get("state") in ENDED

    def parse(self, batch: list[LogLine]) -> list[Lines]:
        if self.tag:
            new = (line for line in batch if line.stamp > self._logged)
            return [self.text(line.text.decode(errors="replace").rstrip(), line.stamp) for line in new]
        return [lines for line in batch if (lines := self._parse_event(line))]

    def text(self, line: str, stamp: str | None = None) -> Lines:
        return Lines(
            self.stream, self.node, None, self.tag or f"node {self.node}", [line], stamp and f"{stamp} {stamp}"
        )

    def _parse_event(self, line: LogLine) -> Lines | None:
        if self.has_verdict:
            return None  # What follows is of a container that was restarted.
        lines, status = parse_event(line.text, self.stream, self.node, f"{self.since} {line.stamp}")
        if status:
            self.status, self.since = status, line.stamp
        return None if lines.first is None and line.stamp <= self._logged else lines


class Run:
    def __init__(self, pod: Object, node: int, container: str, position: str | None) -> None:
        self.node, self._container = node, container
        self.output = Output(stream_name(node, pod), node, position)
        self._ended: Object | None = None
        self.started = self.restarted = False
        self.update(pod, gone=False)

    def update(self, pod: Object, *, gone: bool) -> None:
        self.pod, self.gone = pod, gone
        own: Object = next(
            (each for each in dig(pod, "status", "containerStatuses") or () if each["name"] == self._container), {}
        )
        ended = dig(own, "lastState", "terminated") or dig(own, "state", "terminated")
        # The kubelet makes up such an end for a container that never began, too.
        if dig(ended, "reason") != "ContainerStatusUnknown" or self.started:
            self._ended = self._ended or ended
        self.started = self.started or bool(self._ended or dig(own, "state", "running"))
        self.restarted = self.restarted or own.get("restartCount", 0) > 0

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def is_over(self) -> bool:
        """By the cluster's word, which does not prove that the processes are."""
        return bool(self._ended) or self.gone or dig(self.pod, "status", "phase") in ("Failed", "Succeeded")

    @property
    def is_deleted(self) -> bool:
        return self.gone or "deletionTimestamp" in self.pod["metadata"]

    @property
    def was_disturbed(self) -> bool:
        """The agent can report a SIGTERM, its own or a peer's, before the watch reports the deletion behind it."""
        return dig(self.status, "ending", "reason") in ("signalled", "peer_lost")

    @property
    def is_signalled(self) -> bool:
        ending = dig(self.status, "ending") or {}
        return ending.get("reason") == "signalled" and ending.get("node") == self.node

    @property
    def verdict(self) -> Status | None:
        """From the termination message, which does not wait for the log but may be cut."""
        with suppress(ValueError, AttributeError):
            status = json.loads(dig(self._ended, "message") or "")
            if status.get("state") in ENDED:
                return cast("Status", status)
        return None

    @property
    def status(self) -> Status | None:
        output = self.output
        return output.status if output.has_verdict or not output.is_read else self.verdict or output.status

    @property
    def state(self) -> str | None:
        return self.status.get("state") if self.status else None

    @property
    def presence(self) -> Presence:
        if self.output.has_verdict:
            return "ended"
        if not self.started:
            if self.is_over or not self.pod["spec"].get("nodeName"):
                return "ended" if self.is_over else "queued"
            # A kubelet that is up removes such a pod at once. On a node that is down it stays for ever.
            return "unreachable" if self.is_deleted else "starting"
        if self.is_over:
            return "up" if not self.output.is_read else "ended" if self._ended else "vanished"
        # When a node stops reporting, the control plane marks its pods not ready and can say nothing of containers.
        is_cut_off = condition(self.pod, "Ready", "False") and condition(self.pod, "ContainersReady")
        return "unreachable" if is_cut_off and not self.pod["spec"].get("readinessGates") else "up"

    @property
    def fault(self) -> Fault | None:
        """Other than a plain deletion, whose meaning depends on the rest of the job."""
        if self.state == "succeeded":
            return None
        if fault := trouble.disruption(self.pod):
            return fault
        if self.is_deleted or not (self._ended and self.output.is_read):
            return None
        return trouble.exit_fault(self.pod, self._ended, has_verdict=self.state in ENDED)


def stream_name(node: int, pod: Object) -> str:
    return f"{node}/{pod['metadata']['uid']}"
