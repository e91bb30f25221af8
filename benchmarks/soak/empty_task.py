"""A deferred task that does nothing, and returns how long Airflow took to resume it."""

import asyncio
import time

from airflow.sdk import BaseOperator
from airflow.triggers.base import BaseTrigger, TriggerEvent


class Moment(BaseTrigger):
    def __init__(self, after):
        super().__init__()
        self.after = after

    def serialize(self):
        return f"{__name__}.Moment", {"after": self.after}

    async def run(self):
        await asyncio.sleep(self.after)
        yield TriggerEvent(time.time())


class Empty(BaseOperator):
    def execute(self, context):
        self.defer(trigger=Moment(context["dag_run"].conf["after"]), method_name="resumed")

    def resumed(self, context, event):
        return time.time() - event
