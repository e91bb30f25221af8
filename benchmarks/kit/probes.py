"""Triggers that measure the triggerer that runs them."""

import asyncio
import time

from airflow.sdk.execution_time import comms, task_runner
from airflow.triggers.base import BaseTrigger, TriggerEvent

BEAT, NOTICEABLE = 0.05, 0.01


class Pulse(BaseTrigger):
    """Notes in a file when the triggerer's event loop woke it late, and by how much."""

    def __init__(self, file):
        super().__init__()
        self.file = file

    def serialize(self):
        return f"{__name__}.Pulse", {"file": self.file}

    async def run(self):
        # A triggerer's first question to Airflow takes seconds and much memory, whichever trigger asks it.
        await task_runner.SUPERVISOR_COMMS.asend(comms.GetVariable(key="zernel_deployment_id"))
        with open(self.file, "w", buffering=1) as notes:  # noqa: ASYNC230
            while True:
                due = time.monotonic() + BEAT
                await asyncio.sleep(BEAT)
                if (late := time.monotonic() - due) > NOTICEABLE:
                    print(time.time(), late, file=notes)
        yield


class Idle(BaseTrigger):
    """Does nothing, and so costs what Airflow itself spends on a trigger."""

    def serialize(self):
        return f"{__name__}.Idle", {}

    async def run(self):
        yield TriggerEvent(await asyncio.Future())
