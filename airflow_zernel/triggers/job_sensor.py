"""The trigger of a deferred `ZernelJobSensor`."""

from __future__ import annotations

import contextlib
import socket
from typing import Any

from airflow_zernel.bridge import registry
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.backoff import retry_until_reachable
from airflow_zernel.core.errors import BadSpec, Refused, Unreachable
from airflow_zernel.core.worker import explain
from airflow_zernel.triggers.base import LOOKUP_TIMEOUT, OnceTrigger
from airflow_zernel.triggers.wait_conditions import WaitCondition, WaitResult, check_repeatedly


class ZernelJobSensorTrigger(OnceTrigger):
    """Fires when the sensor's wait condition is met, or no longer can be."""

    def __init__(self, question: dict[str, Any], target: dict[str, Any], version: int = 1) -> None:
        super().__init__()
        self.question, self.target, self.version = question, target, version

    def serialize(self) -> tuple[str, dict[str, Any]]:
        keywords = {"question": self.question, "target": self.target, "version": self.version}
        return "airflow_zernel.triggers.job_sensor.ZernelJobSensorTrigger", keywords

    async def _wait_for_event(self) -> dict[str, Any]:
        try:
            backend = await retry_until_reachable(lambda: registry.abackend_for(self.target), self.log, LOOKUP_TIMEOUT)
            try:
                # As text, since Airflow would read some keys of a script's result as its own serialization.
                event = {"answer": (await self._wait(backend)).model_dump_json()}
            finally:
                await backend.close()
        except (BadSpec, Refused, Unreachable) as error:
            event = {"error": f"The triggerer on {socket.gethostname()} cannot read the job: {error}"}
        return event

    async def _wait(self, backend: Backend) -> WaitResult:
        log, logged = self.log, None
        try:
            async with contextlib.aclosing(check_repeatedly(backend, WaitCondition(**self.question), log)) as stream:
                while (result := await anext(stream)).kind == "not_yet":
                    if result.message != logged:
                        log.info(logged := result.message)
                return result
        except BadSpec as error:
            return WaitResult(kind="failed", message=str(error), diagnosis=explain(error))
