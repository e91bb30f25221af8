"""`stall_timeout`: node 0 hears every node's activity, and ends the job when all have stood still for too long."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.ending import StopSignal
    from airflow_zernel.agent.peers.link import PeerLink
    from airflow_zernel.agent.reporting.progress import Progress

MAX_TICK = 2.0  # a longer gap means that the node itself was suspended, which does not count
ANSWER_TIMEOUT = 15.0


class StallDetector:
    """Before it gives its verdict, node 0 calls the roll, and each node takes its ranks' stacks before it answers.

    A node that does not answer is lost rather than stalled, and the link has the say on that.
    """

    def __init__(
        self,
        limit: float,
        node: int,
        link: PeerLink,
        progress: Progress,
        stop: StopSignal,
        look: Callable[[], dict[str, str]],
    ) -> None:
        self._limit, self._node, self._link, self._progress, self._stop = limit, node, link, progress, stop
        self._look = look
        self.stacks: dict[str, str] = {}
        self._roll = 0  # the number of the last call, made or answered
        self._called_at: float | None = None
        self._mark = (0, 0)
        self._idle, self._ticked_at = 0.0, time.monotonic()

    def tick(self) -> None:
        if self._node and (roll := self._link.shared.get(0, {}).get("roll", 0)) > self._roll:
            self._roll, self.stacks = roll, self._look()
        own = {"roll": self._roll, "activity": self._progress.activity}
        if self._node:
            self._link.share(own)
        else:
            self._judge([own, *self._link.shared.values()])

    def _judge(self, nodes: list[dict[str, Any]]) -> None:
        now = time.monotonic()
        gap, self._ticked_at = now - self._ticked_at, now
        steps, prints = (sum(node["activity"][index] for node in nodes) for index in (0, 1))
        mark = (steps, 0 if steps else prints)
        was_cut_off = self._called_at is not None and now - self._called_at > ANSWER_TIMEOUT
        if mark != self._mark or was_cut_off:
            self._mark, self._idle, self._called_at = mark, 0, None
        elif self._called_at is None:
            self._idle += min(gap, MAX_TICK)
            if self._idle >= self._limit:
                self._roll, self._called_at = self._roll + 1, now
                self._link.share({"roll": self._roll})
                self.stacks = self._look()
        elif sum(node["roll"] == self._roll for node in nodes) == self._link.size:
            what = "taken a step" if steps else "printed anything"
            self._stop.set("stalled", f"No rank has {what} for stall_timeout ({self._limit:g} s).")
