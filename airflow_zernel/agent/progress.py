"""How far a node's ranks have got."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_zernel.agent.protocol import Status

MOST_METRICS = 200


class Progress:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._step: int | None = None
        self._metrics: dict[str, tuple[int, Any]] = {}  # the lowest rank that reports each, and its last value
        self._checkpoint: str | None = None

    def saw(self, rank: int | None, lines: list[str]) -> None:
        """A rank printed something."""

    def told(self, message: dict[str, Any]) -> None:
        """A script called `training.report` or `training.checkpoint`."""
        with self._lock:
            if message["type"] == "checkpoint":
                self._checkpoint = message["path"]
                return
            if isinstance(message["step"], (int, float)):
                self._step = int(message["step"])
            for name, value in message["metrics"].items():
                known = self._metrics.get(name)
                if message["rank"] <= known[0] if known else len(self._metrics) < MOST_METRICS:
                    self._metrics[name] = message["rank"], value

    def status(self) -> Status:
        with self._lock:
            status: Status = {"metrics": {name: value for name, (_, value) in self._metrics.items()}}
            if self._step is not None:
                status["step"] = self._step
            if self._checkpoint:
                status["checkpoint"] = self._checkpoint
            return status
