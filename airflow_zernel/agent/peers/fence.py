"""Keep the promise on which a replacement relies: a node that has been cut off has stopped by a known time."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from airflow_zernel.agent import processes

if TYPE_CHECKING:
    from airflow_zernel.agent.ending import StopSignal
    from airflow_zernel.agent.plan import Plan

TICK = 0.25
SUPERVISOR_TIMEOUT = 3.0


def fence(plan: Plan, stop: StopSignal) -> None:
    """Runs in a thread that touches no disk, since the partition that cuts off a node can hang its supervisor's too."""
    last, kill_at = _now(), None
    while True:
        time.sleep(TICK)
        now = _now()
        if plan.nodes > 1 and now - last > plan.lost_after:
            # Its replacement may be training by now, so there is no grace in which to overwrite a checkpoint.
            stop.set("peer_lost", f"The node was suspended for {now - last:.0f} s.", peer=stop.node)
            kill_at = now
        elif kill_at is None and stop.ending:
            kill_at = now + plan.stop_grace + SUPERVISOR_TIMEOUT
        if kill_at is not None and now >= kill_at:
            return processes.kill_descendants()
        last = now


def _now() -> float:
    """Unlike the monotonic clock, this one goes on while the machine sleeps."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
