"""The one reason for which a node stops. Any thread may give one, and the first counts."""

from __future__ import annotations

import contextlib
import queue
from typing import TYPE_CHECKING, Any, cast

from airflow_zernel.agent import processes

if TYPE_CHECKING:
    from airflow_zernel.agent.protocol import Ending, Reason


class CannotStart(Exception):
    """The plan names something that is not on this node. The message names the argument."""


class StopSignal:
    """It takes no lock, so a signal handler may ring it."""

    def __init__(self, node: int) -> None:
        self.node = node
        self._endings: list[Ending] = []
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def ending(self) -> Ending | None:
        return self._endings[0] if self._endings else None

    def set(self, reason: Reason, message: str, **details: Any) -> None:
        """`details` are any other fields of an `Ending`."""
        ending = {"reason": reason, "node": self.node, "peer": None, "message": message, "tail": [], **details}
        self.relay(cast("Ending", ending))

    def set_for_exit(self, reason: Reason, who: str, code: int, tail: list[str], rank: int | None = None) -> None:
        self.set(reason, f"{who} {processes.describe(code)}.", tail=tail, code=code, rank=rank)

    def relay(self, ending: Ending) -> None:
        if not self._endings:
            self._endings.append(ending)
            self.wake()

    def wake(self) -> None:
        """Have the supervisor look again now."""
        self._wakes.put(None)

    def sleep(self, seconds: float) -> None:
        with contextlib.suppress(queue.Empty):
            self._wakes.get(timeout=seconds)
