"""Share something that all jobs of a process need, such as its log."""

from __future__ import annotations

import asyncio
import time


class Pace:
    """Hands out turns, first come, first served."""

    def __init__(self) -> None:
        self._free_at = 0.0

    async def wait_turn(self, lasting: float) -> None:
        now = time.monotonic()
        turn = max(self._free_at, now)
        self._free_at = turn + lasting
        await asyncio.sleep(turn - now)
