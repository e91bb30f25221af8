"""`stall_timeout`: node 0 hears of every node's activity, and ends the job when there has been none for too long."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.peers.link import PeerLink
    from airflow_zernel.agent.reporting.progress import Progress
    from airflow_zernel.agent.stop_signal import StopSignal

MAX_TICK = 2.0  # a longer gap means that the node itself was suspended, which does not count
ANSWER_TIMEOUT = 15.0


class StallDetector:
    """Decides that a job has stalled. First, node 0 sends a probe, and each node collects its stacks and answers.

    A node that does not answer is lost and not stalled. The link decides that.
    """

    def __init__(
        self,
        limit: float,
        node: int,
        link: PeerLink,
        progress: Progress,
        stop: StopSignal,
        collect_stacks: Callable[[], dict[str, str]],
    ) -> None:
        self._limit, self._node, self._link, self._progress, self._stop = limit, node, link, progress, stop
        self._collect_stacks = collect_stacks
        self.stacks: dict[str, str] = {}
        self._probe = 0  # the number of the last probe that this node sent or answered
        self._probed_at: float | None = None
        self._activity = (0, 0)
        self._idle_seconds, self._ticked_at = 0.0, time.monotonic()

    def tick(self, *, is_paused: bool) -> None:
        """While the ranks of any node are paused, the others can only wait for them, and that is no stall."""
        if self._node and (probe := self._link.shared.get(0, {}).get("probe", 0)) > self._probe:
            self._probe, self.stacks = probe, self._collect_stacks()
        own = {"probe": self._probe, "activity": self._progress.activity, "is_paused": is_paused}
        if self._node:
            self._link.share(own)
        else:
            self._decide([own, *self._link.shared.values()])

    def _decide(self, nodes: list[dict[str, Any]]) -> None:
        now = time.monotonic()
        gap, self._ticked_at = now - self._ticked_at, now
        steps, prints = (sum(node["activity"][index] for node in nodes) for index in (0, 1))
        activity = (steps, 0 if steps else prints)
        was_cut_off = self._probed_at is not None and now - self._probed_at > ANSWER_TIMEOUT
        if activity != self._activity or was_cut_off or any(node["is_paused"] for node in nodes):
            self._activity, self._idle_seconds, self._probed_at = activity, 0, None
        elif self._probed_at is None:
            self._idle_seconds += min(gap, MAX_TICK)
            if self._idle_seconds >= self._limit:
                self._probe, self._probed_at = self._probe + 1, now
                self._link.share({"probe": self._probe})
                self.stacks = self._collect_stacks()
        elif sum(node["probe"] == self._probe for node in nodes) == self._link.size:
            what = "taken a step" if steps else "printed anything"
            self._stop.set("stalled", f"No rank has {what} for stall_timeout ({self._limit:g} s).")
