"""A trigger for the harness's own tests, which tells what its part of Airflow can see."""

import asyncio
import os
from pathlib import Path

from airflow.sdk import Variable
from airflow.triggers.base import BaseTrigger, TriggerEvent


def look(dag_file, secret):
    dag_id = Path(dag_file).parent.name.partition("-")[0]
    logs = Path(os.environ["AIRFLOW_HOME"], "logs", f"dag_id={dag_id}").rglob("*.log")
    return {
        "dag_file": os.path.exists(dag_file),
        "logs": [file.name for file in logs],
        "secret": Variable.get(secret, default=None),
    }


class LookingTrigger(BaseTrigger):
    """It looks once the file `gate` exists."""

    def __init__(self, gate, dag_file, secret):
        super().__init__()
        self.gate, self.dag_file, self.secret = gate, dag_file, secret

    def serialize(self):
        return "looking.LookingTrigger", {"gate": self.gate, "dag_file": self.dag_file, "secret": self.secret}

    async def run(self):
        self.log.info("the trigger speaks")
        while not await asyncio.to_thread(os.path.exists, self.gate):
            await asyncio.sleep(0.2)
        yield TriggerEvent(await asyncio.to_thread(look, self.dag_file, self.secret))
