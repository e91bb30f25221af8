"""Rate limits for what all jobs of a process share, such as its log."""

from __future__ import annotations

import asyncio
import functools
import time

LONGEST_REST = 10.0


class Pace:
    """Hands out turns, first come, first served."""

    def __init__(self) -> None:
        self._free_at = 0.0

    async def wait_turn(self, lasting: float) -> None:
        now = time.monotonic()
        turn = max(self._free_at, now)
        self._free_at = turn + lasting
        await asyncio.sleep(turn - now)


class Gate:
    """Lets so many tasks of an event loop through at a time, first come, first served."""

    def __init__(self, width: int) -> None:
        self._of_loop = functools.lru_cache(maxsize=1)(lambda loop: asyncio.Semaphore(width))

    def passage(self) -> asyncio.Semaphore:
        return self._of_loop(asyncio.get_running_loop())


def rest_after(answer_seconds: float, least: float) -> float:
    """The pause after a routine question to Airflow. At a fixed rate, they would take all of a slow triggerer."""
    return max(least, min(3 * answer_seconds, LONGEST_REST))
