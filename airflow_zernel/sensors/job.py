"""Wait for a job that this task did not start. DAG files import this, so it loads no client library until it runs."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from airflow.sdk import BaseSensorOperator, PokeReturnValue

from airflow_zernel.compat import AirflowException, AirflowFailException, AirflowSkipException, conf
from airflow_zernel.core import defaults
from airflow_zernel.operators.base import dag_folder

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.argument_types import TargetArgument, Templated
    from airflow_zernel.core.backend import Backend
    from airflow_zernel.runtime.questions import Answer, Question

POKE_PATIENCE = 120.0


class ZernelJobSensor(BaseSensorOperator):
    """Wait for a job to reach a state or to save a new checkpoint, and fail with its diagnosis if it fails first.

    It only reads. It returns what a training task does, as the job stands at that moment.

    :param job: The `job` that a training task returned, or `KIND/NAME` for any job on Kubernetes.
    :param target: The job's target.
    :param until: `running`, `checkpoint`, `succeeded`, or `ended` in whichever way.
    :param after: With `until="checkpoint"`, the checkpoint that is known already.
    :param deferrable: Wait in the triggerer. By default, `[operators] default_deferrable`. Never for a local job.
    """

    template_fields = ("job", "target", "until", "after")
    template_fields_renderers = {"target": "json"}  # noqa: RUF012

    def __init__(
        self,
        *,
        job: Templated,
        target: TargetArgument,
        until: Literal["running", "checkpoint", "succeeded", "ended"] | Templated = defaults.SENSOR_UNTIL,
        after: Templated | None = None,
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"multiple_outputs": True, **kwargs})
        self.job, self.target, self.until, self.after, self.deferrable = job, target, until, after, deferrable

    def execute(self, context: Context) -> Any:
        is_local = isinstance(self.target, dict) and self.target.get("type") == "local"
        if self.deferrable and not is_local:
            self._defer()
        return super().execute(context)

    def _defer(self) -> None:
        from airflow_zernel.triggers.base import sensor_timeout
        from airflow_zernel.triggers.job_sensor import ZernelJobSensorTrigger

        with _without_retries():
            question, backend = self._read_arguments()
        trigger = ZernelJobSensorTrigger(question.model_dump(), backend.target)
        self.defer(trigger=trigger, method_name="execute_complete", timeout=sensor_timeout(self.timeout))

    def execute_complete(self, context: Context, event: dict[str, Any]) -> Any:
        from airflow_zernel.runtime.questions import Answer

        if "error" in event:
            raise AirflowException(event["error"])
        return self._conclude(Answer.model_validate_json(event["answer"]), context).xcom_value

    def poke(self, context: Context) -> PokeReturnValue:
        with _without_retries():
            return self._conclude(asyncio.run(self._ask(*self._read_arguments())), context)

    def _read_arguments(self) -> tuple[Question, Backend]:
        from airflow_zernel.runtime.connections.targets import backend_for
        from airflow_zernel.runtime.questions import Question

        question = Question.from_arguments({"job": self.job, "until": self.until, "after": self.after})
        return question, backend_for(self.target, dag_folder(self))

    async def _ask(self, question: Question, backend: Backend) -> Answer:
        from airflow_zernel.runtime.questions import Answer, answers

        try:
            async with contextlib.aclosing(answers(backend, question, self.log)) as stream:
                return await asyncio.wait_for(anext(stream), min(POKE_PATIENCE, max(self.timeout, 10)))
        except asyncio.TimeoutError:
            return Answer(kind="not_yet", message=f"There is no word of job {question.job} yet.")
        finally:
            await backend.close()

    def _conclude(self, answer: Answer, context: Context) -> PokeReturnValue:
        from airflow_zernel.runtime import outcome, publicity

        self.log.info("%s", answer.message)
        if answer.diagnosis:
            # A retry would only find the same failed job.
            failure = outcome.failure(answer.diagnosis, no_retry_on=[answer.diagnosis.cause])
            context["ti"].xcom_push("diagnosis", failure.diagnosis)
            raise failure
        if answer.kind == "never":
            raise AirflowSkipException(answer.message)
        publicity.fill_outlet_events(self, context, answer.value)
        return PokeReturnValue(is_done=answer.kind == "yes", xcom_value=answer.value)


@contextlib.contextmanager
def _without_retries() -> Iterator[None]:
    from airflow_zernel.core.errors import BadSpec

    try:
        yield
    except BadSpec as error:
        raise AirflowFailException(str(error)) from None
