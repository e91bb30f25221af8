"""A deferred task that does nothing, and returns how long Airflow took to resume it. It is loaded as a plugin."""

import asyncio
import time

from airflow.sdk import BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent


class Moment(BaseTrigger):
    def serialize(self):
        return "empty_task.Moment", {}

    async def run(self):
        await asyncio.sleep(3)  # until the worker that deferred has gone
        yield TriggerEvent(time.time())


class Empty(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Moment(), method_name="resumed")

    def resumed(self, context, event):
        return time.time() - event
