"""Wait on behalf of a deferred `ZernelJobSensor`."""

from __future__ import annotations

import contextlib
import socket
from typing import Any

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.core.worker import explain
from airflow_zernel.runtime.connections import targets
from airflow_zernel.runtime.questions import Answer, Question, answers
from airflow_zernel.triggers.base import OnceTrigger


class ZernelJobSensorTrigger(OnceTrigger):
    def __init__(self, question: dict[str, Any], target: dict[str, Any], version: int = 1) -> None:
        super().__init__()
        self.question, self.target, self.version = question, target, version

    async def _wait_for_event(self) -> dict[str, Any]:
        try:
            backend = await targets.abackend_for(self.target)
            try:
                # As text, since Airflow would read some keys of a script's result as its own serialization.
                event = {"answer": (await self._wait(backend)).model_dump_json()}
            finally:
                await backend.close()
        except (BadSpec, Refused) as error:
            event = {"error": f"The triggerer on {socket.gethostname()} cannot look at the job: {error}"}
        return event

    async def _wait(self, backend: Backend) -> Answer:
        log, said = self.log, None
        try:
            async with contextlib.aclosing(answers(backend, Question(**self.question), log)) as stream:
                while (answer := await anext(stream)).kind == "not_yet":
                    if answer.message != said:
                        log.info(said := answer.message)
                return answer
        except BadSpec as error:
            return Answer(kind="failed", message=str(error), diagnosis=explain(error))
