"""Wait for a node to change. One thread looks out for all who wait, so hundreds of quiet jobs cost little."""

from __future__ import annotations

import threading
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_zernel.agent.serve.node import Node

TICK = 0.05


class Changes:
    def __init__(self) -> None:
        self._waiting: dict[threading.Event, tuple[Node, tuple[Any, ...]]] = {}
        threading.Thread(target=self._look_out, daemon=True).start()

    def wait(self, node: Node, signature: tuple[Any, ...], timeout: float) -> None:
        changed = threading.Event()
        self._waiting[changed] = node, signature
        changed.wait(timeout)
        del self._waiting[changed]

    def wake(self, node: Node) -> None:
        for changed, (watched, _) in self._waiting.copy().items():
            if watched.folder == node.folder:
                changed.set()

    def _look_out(self) -> None:
        while True:
            time.sleep(TICK)
            for changed, (node, signature) in self._waiting.copy().items():
                if node.signature() != signature:
                    changed.set()
