"""What every operator that owns a job has in common: Airflow's entry points, which all lead to one `Shift`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator

from airflow_zernel.compat import AirflowTaskTimeout, TaskDeferralError, TaskDeferralTimeout
from airflow_zernel.links import LINKS

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_zernel.core.backend import Backend
    from airflow_zernel.core.log import Log
    from airflow_zernel.core.spec import Spec
    from airflow_zernel.runtime.shift import Shift


def dag_folder(task: Any) -> Path:
    """Where the relative paths in a task's arguments start."""
    return Path(dag.fileloc).parent if (dag := task.get_dag()) else Path.cwd()


class JobOperator(BaseOperator):
    target: Any
    deferrable: bool | None
    no_retry_on: Collection[str]
    operator_extra_links = LINKS
    _shift: Shift | None = None

    def _describe(self, context: Context, scratch: Path, log: Log) -> tuple[Spec, dict[str, Path]]:
        """Return the spec, and the files to ship by their names in the bundle."""
        raise NotImplementedError

    def _backend(self) -> Backend:
        from airflow_zernel.runtime.connections.targets import backend_for

        return backend_for(self.target, dag_folder(self))

    def execute(self, context: Context) -> dict[str, Any]:
        return self._on_shift(context, lambda shift: shift.begin())

    def execute_complete(
        self, context: Context, event: dict[str, Any], slot: str | None = None, target: Any = None
    ) -> dict[str, Any]:
        """`dag.test()` passes the event alone."""
        trouble = TaskDeferralError(event["error"]) if "error" in event else None
        return self._on_shift(context, lambda shift: shift.resume(slot, target, trouble))

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        """When a trigger crashes or times out, Airflow calls no kill hook: this is the only chance to mind the job."""
        if next_method != "__fail__":
            return super().resume_execution(next_method, next_kwargs, context)
        trouble: BaseException | None = None
        try:
            super().resume_execution(next_method, next_kwargs, context)
        except TaskDeferralTimeout:
            trouble = AirflowTaskTimeout()
        except TaskDeferralError as error:
            trouble = error
        return self._on_shift(context, lambda shift: shift.resume(None, None, trouble))

    def on_kill(self) -> None:
        if self._shift:
            self._shift.interrupt()

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """Leave text with no template in it as typed: Jinja would drop its last newline, and trip over `${#x}`."""
        if type(content).__module__.startswith("pathlib"):  # which Airflow would pass over, templates and all
            content = str(content)
        if not isinstance(content, str):
            return super().render_template(content, context, *args, **kwargs)
        if "{{" not in content and "{%" not in content:
            return content
        if content.endswith("\n"):
            return self._render_text(content, context)
        return super().render_template(content, context, *args, **kwargs)

    def _render_text(self, template: str, context: Context) -> str:
        """With its last newline, and as text even in a DAG that renders native objects."""
        dag = self.get_dag()
        environment = dag.get_template_env(force_sandboxed=True) if dag else self.get_template_env()
        return str(environment.overlay(keep_trailing_newline=True).from_string(template).render(context))

    def _on_shift(self, context: Context, work: Callable[[Shift], dict[str, Any]]) -> dict[str, Any]:
        from airflow_zernel.runtime.shift import Shift

        self._shift = Shift(self, context)
        try:
            return work(self._shift)
        finally:
            self._shift = None
