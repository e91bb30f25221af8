"""The base class of the operators that own a job."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.bridge.versions import FAILED_DEFERRAL, AirflowTaskTimeout, TaskDeferralError, TaskDeferralTimeout
from airflow_zernel.links import LINKS
from airflow_zernel.operators.worker.owner import JobOwner

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.operators.worker.execution import TaskExecution


def dag_folder(task: Any) -> Path:
    """Return the folder where the relative paths in a task's arguments start."""
    return Path(dag.fileloc).parent if (dag := task.get_dag()) else Path.cwd()


class JobOperator(JobOwner):
    """An operator that owns a job. Each of Airflow's entry points leads to one `TaskExecution`."""

    operator_extra_links = LINKS
    _execution: TaskExecution | None = None

    def execute(self, context: Context) -> dict[str, Any]:
        return self._with_execution(context, lambda execution: execution.begin())

    def execute_complete(
        self, context: Context, event: dict[str, Any], slot: str | None = None, target: Any = None
    ) -> dict[str, Any]:
        """Continue after the trigger has fired. `dag.test()` passes only the event."""
        failure = TaskDeferralError(event["error"]) if "error" in event else None
        return self._with_execution(context, lambda execution: execution.resume(slot, target, failure))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """Handle a trigger that crashed or timed out. Airflow calls no kill hook then, so only this sees the job."""
        if next_method != FAILED_DEFERRAL:
            return super().resume_execution(next_method, next_kwargs, context)
        failure: BaseException | None = None
        try:
            super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout:
            failure = AirflowTaskTimeout()
        except TaskDeferralError as error:
            failure = error
        return self._with_execution(context, lambda execution: execution.resume(None, None, failure))

    def on_kill(self) -> None:
        if self._execution:
            self._execution.interrupt()

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """Leave text with no template in it as typed: Jinja would drop its last newline, and fail on `${#x}`."""
        if type(content).__module__.startswith("pathlib"):  # Airflow would not render a path
            content = str(content)
        if not isinstance(content, str):
            return super().render_template(content, context, *args, **kwargs)
        if "{{" not in content and "{%" not in content:
            return content
        if content.endswith("\n"):
            return self._render_text(content, context)
        return super().render_template(content, context, *args, **kwargs)

    def _render_text(self, template: str, context: Context) -> str:
        """Render with the last newline kept, and as text even in a DAG that renders native objects."""
        dag = self.get_dag()
        environment = dag.get_template_env(force_sandboxed=True) if dag else self.get_template_env()
        return str(environment.overlay(keep_trailing_newline=True).from_string(template).render(context))

    def _with_execution(self, context: Context, work: Callable[[TaskExecution], dict[str, Any]]) -> dict[str, Any]:
        from airflow_zernel.operators.worker.execution import TaskExecution

        self._execution = TaskExecution(self, context)
        try:
            return work(self._execution)
        finally:
            self._execution = None
