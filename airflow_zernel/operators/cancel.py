"""Stop a job that another task started. DAG files import this, so it loads no client library until it runs."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_zernel.compat import AirflowFailException
from airflow_zernel.operators.base import dag_folder

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.argument_types import TargetArgument, Templated


class ZernelCancelOperator(BaseOperator):
    """Stop a job, with its `stop_grace`, wait until it has ended, and clean up after it.

    A job that has ended already keeps its outcome and is only cleaned up, so this can be a teardown. It returns what a
    training task does.

    :param job: The `job` that a training task returned.
    :param target: The job's target.
    """

    template_fields = ("job", "target")
    template_fields_renderers = {"target": "json"}  # noqa: RUF012

    def __init__(self, *, job: Templated, target: TargetArgument, **kwargs: Any) -> None:
        super().__init__(**{"multiple_outputs": True, **kwargs})
        self.job, self.target = job, target

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_zernel.core.errors import BadSpec
        from airflow_zernel.runtime import cancelling, outcome
        from airflow_zernel.runtime.connections import targets
        from airflow_zernel.runtime.questions import Question

        why = f"The task {self.task_id} cancelled the job."
        try:
            question = Question.from_arguments({"job": self.job})
            if question.is_foreign:
                raise BadSpec(f"job: {question.job!r} was started by something else, which has to stop it too.")
            backend = targets.backend_for(self.target, dag_folder(self))
            return outcome.summary(asyncio.run(cancelling.cancel(backend, question.job, why, self.log)))
        except BadSpec as error:
            raise AirflowFailException(str(error)) from None
