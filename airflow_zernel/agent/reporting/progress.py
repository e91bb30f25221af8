"""How far a node's ranks have got, from what they report and what they print."""

from __future__ import annotations

import math
import re
import threading
from typing import TYPE_CHECKING, Any

from airflow_zernel.agent.reporting import reading

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.ending import StopSignal
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.protocol import Status

MAX_METRICS, MAX_METRIC_LENGTH = 200, 1000
LOSS = re.compile(r"(?i)((train|training|total|lm)[\W_])*loss([\W_](train|step))?")
# Mixed precision can overflow for a step or two and recover.
MAX_NAN_REPORTS = 3


class Progress:
    def __init__(self, plan: Plan, stop: StopSignal, say: Callable[[str], None]) -> None:
        self._plan, self._stop, self._say = plan, stop, say
        # Now, since the node's Python may be too old for one, and an error in a reader's thread would hang its rank.
        self._patterns = {name: re.compile(pattern) for name, pattern in plan.metric_patterns.items()}
        self._lock = threading.Lock()
        self._parsers: dict[int, reading.MetricParser] = {}
        self._steps: dict[int, int] = {}  # by rank
        self._moves = self._prints = 0
        self._metrics: dict[str, tuple[int, Any]] = {}  # the lowest rank that reports each, and its last value
        self._nans: dict[tuple[int, str], set[object]] = {}  # the reports in a row in which a rank's loss was no number
        self._urls: dict[str, str] = {}
        self._said: set[str] = set()

    @property
    def activity(self) -> list[int]:
        """How often a step has been taken, and how often anything has been said."""
        with self._lock:
            return [self._moves + sum(reader.evaluated for reader in self._parsers.values()), self._prints]

    def saw(self, rank: int | None, lines: list[str]) -> None:
        """A rank printed something."""
        rank = rank or 0
        with self._lock:
            self._prints += 1
            if rank not in self._parsers:
                self._parsers[rank] = reading.MetricParser(self._patterns)
        reader = self._parsers[rank]
        self.saw_setup(lines)
        for line in lines:
            if values := reader.read(line):
                self._take(rank, values.pop("step", None), values)
        for name, text in reader.misread.items():
            self._warn(name, f"metric_patterns[{name!r}] caught {text[:80]!r}, which is not a number.")

    def saw_setup(self, lines: list[str]) -> None:
        for line in lines:
            if found := reading.dashboards(line):
                self._urls = {**found, **self._urls}

    def told(self, message: dict[str, Any]) -> None:
        """A script called `training.report`."""
        self._prints += 1
        self._take(message["rank"], message["step"], message["metrics"])

    def conclude(self) -> None:
        """A loss that ends as NaN has stayed so, however few reports there were."""
        for rank, name in list(self._nans):
            self._diverge(rank, name)

    def status(self) -> Status:
        with self._lock:
            status: Status = {"metrics": {name: value for name, (_, value) in self._metrics.items()}}
            if self._steps:
                status["step"] = max(self._steps.values())
            if self._urls:
                status["urls"] = self._urls
            return status

    def _take(self, rank: int, step: Any, metrics: dict[str, Any]) -> None:
        with self._lock:
            step = int(step) if isinstance(step, (int, float)) and abs(step) < 2**63 else None
            if step is not None and step != self._steps.get(rank):
                self._steps[rank] = step
                self._moves += 1
            for name, value in metrics.items():
                known = self._metrics.get(name)
                if rank <= known[0] if known else len(self._metrics) < MAX_METRICS:
                    self._metrics[name] = rank, value if len(repr(value)) <= MAX_METRIC_LENGTH else "(too long)"
        for name in filter(LOSS.fullmatch, metrics):
            self._watch_loss(rank, name, metrics[name], step)

    def _watch_loss(self, rank: int, name: str, value: Any, step: int | None) -> None:
        if not isinstance(value, float) or math.isfinite(value):
            self._nans.pop((rank, name), None)
            return
        reports = self._nans.setdefault((rank, name), set())
        if len(reports) < MAX_NAN_REPORTS:
            reports.add(object() if step is None else step)  # a progress bar shows one step many times
        if len(reports) == MAX_NAN_REPORTS:
            self._diverge(rank, name)

    def _diverge(self, rank: int, name: str) -> None:
        when = f", at step {self._steps[rank]}" if rank in self._steps else ""
        message = f"The {name} has become NaN or infinite and stayed so{when}."
        if self._plan.stop_on_nan:
            self._stop.set("diverged", message, rank=rank)
        else:
            self._warn("", f"{message} Set stop_on_nan=True to have such a job stopped.")

    def _warn(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(f"WARNING: {text}")
