"""Triggers that measure the triggerer that runs them."""

import asyncio

from airflow.sdk.execution_time import comms, task_runner
from airflow.triggers.base import BaseTrigger, TriggerEvent

from benchmarks.kit.stalls import Witness


class Pulse(BaseTrigger):
    """Notes in a file when the triggerer's event loop woke it late, by how much, and why."""

    def __init__(self, file):
        super().__init__()
        self.file = file

    def serialize(self):
        return f"{__name__}.Pulse", {"file": self.file}

    async def run(self):
        # A triggerer's first question to Airflow takes seconds and much memory, whichever trigger asks it.
        await task_runner.SUPERVISOR_COMMS.asend(comms.GetVariable(key="zernel_deployment_id"))
        with open(self.file, "w", buffering=1) as notes:  # noqa: ASYNC230
            await Witness().write(notes)
        yield


class Idle(BaseTrigger):
    """Does nothing, and so costs what Airflow itself spends on a trigger."""

    def serialize(self):
        return f"{__name__}.Idle", {}

    async def run(self):
        yield TriggerEvent(await asyncio.Future())
