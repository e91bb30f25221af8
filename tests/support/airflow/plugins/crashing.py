"""A trigger for tests. Airflow puts its folder of plugins on the triggerer's path."""

import asyncio
import os

from airflow.triggers.base import BaseTrigger


class CrashingTrigger(BaseTrigger):
    """It crashes once a file exists."""

    def __init__(self, cue):
        super().__init__()
        self.cue = cue

    def serialize(self):
        return "crashing.CrashingTrigger", {"cue": self.cue}

    async def run(self):
        while not await asyncio.to_thread(os.path.exists, self.cue):
            await asyncio.sleep(0.2)
        raise RuntimeError("the trigger has crashed")
        yield
