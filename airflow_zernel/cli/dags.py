"""Load a DAG's training tasks and render their templates, outside any run of theirs."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any

import pendulum
from airflow.dag_processing.bundles.manager import DagBundlesManager
from airflow.sdk.execution_time import context as accessors
from airflow.sdk.execution_time import macros

from airflow_zernel import targets
from airflow_zernel.cli import database
from airflow_zernel.cli.output import tell
from airflow_zernel.compat import dag_bag
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.operators.base import JobOperator


def dags() -> Iterator[Any]:
    for bundle in DagBundlesManager().get_all_dag_bundles():
        bundle.initialize()
        bag = dag_bag(bundle)
        for file, error in bag.import_errors.items():
            tell(f"{file} does not import: {error.strip().splitlines()[-1]}")
        yield from bag.dags.values()


def job_tasks(dag: Any) -> dict[str, Any]:
    classes = {task: getattr(task, "operator_class", type(task)) for task in dag.tasks}
    return {task.task_id: task for task, kind in classes.items() if issubclass(kind, JobOperator)}


def find_task(dag_id: str, task_id: str) -> Any:
    dag = next((dag for dag in dags() if dag.dag_id == dag_id), None)
    if dag is None:
        raise BadSpec(f"There is no DAG {dag_id!r}. `airflow dags list` shows those that there are.")
    tasks = job_tasks(dag)
    if task_id not in tasks:
        raise BadSpec(f"DAG {dag_id!r} has no training task {task_id!r}. It has: {', '.join(tasks) or 'none'}.")
    return tasks[task_id]


def target_of(task: Any) -> Any:
    """A manifest's task has none, and names its cluster itself."""
    given = task.partial_kwargs if task.is_mapped else vars(task)
    expanded = getattr(getattr(task, "expand_input", None), "value", {})
    if not isinstance(expanded, dict) or expanded.keys() & {"target", "conn_id", "namespace"}:
        raise BadSpec("It may differ between the task's instances.")
    context, target = context_for(task), given.get("target")
    if target is None:
        namespace = given.get("namespace") or _namespace_in_manifest(task, context)
        target = targets.kubernetes(given.get("conn_id"), namespace=namespace)
    return task.render_template(target, context)


def _namespace_in_manifest(task: Any, context: dict[str, Any]) -> Any:
    if task.is_mapped:
        raise BadSpec("Each instance's manifest may name another namespace, unless the task sets namespace=.")
    task.render_template_fields(context)
    return task._read().namespace


def context_for(task: Any, run_id: str | None = None, map_index: int = -1) -> dict[str, Any]:
    """The template context of an existing run, or of one that starts now, in which no task has an output yet."""
    dag = task.dag
    run = database.dag_run(dag.dag_id, run_id) if run_id else _imagined_run(dag.dag_id)
    date = pendulum.instance(run.logical_date or run.run_after)
    ti = _TaskInstance(task, run.run_id, map_index, is_real=run_id is not None)
    return {
        **{name: getattr(run, name) for name in ("run_id", "data_interval_start", "data_interval_end")},
        "dag": dag,
        "task": task,
        "dag_run": run,
        "ti": ti,
        "task_instance": ti,
        "logical_date": date,
        "ds": date.strftime("%Y-%m-%d"),
        "ds_nodash": date.strftime("%Y%m%d"),
        "ts": date.isoformat(),
        "ts_nodash": date.strftime("%Y%m%dT%H%M%S"),
        "params": {**dag.params.dump(), **task.params.dump(), **(run.conf or {})},
        "macros": macros,
        "conn": accessors.ConnectionAccessor(),
        "var": {"value": accessors.VariableAccessor(False), "json": accessors.VariableAccessor(True)},
    }


def _imagined_run(dag_id: str) -> SimpleNamespace:
    now = pendulum.instance(datetime.now(timezone.utc).replace(microsecond=0))
    dates = dict.fromkeys(("logical_date", "run_after", "data_interval_start", "data_interval_end"), now)
    return SimpleNamespace(dag_id=dag_id, run_id=f"manual__{now.isoformat()}", conf={}, **dates)


class _TaskInstance:
    """As much of one as templates and `XComArg`s ask for."""

    try_number = 1

    def __init__(self, task: Any, run_id: str, map_index: int, *, is_real: bool) -> None:
        self.task, self.dag_id, self.task_id, self.run_id = task, task.dag_id, task.task_id, run_id
        self.map_index, self._is_real = map_index, is_real

    def xcom_pull(self, task_ids: str, key: str = "return_value", **_: Any) -> Any:
        if self._is_real:
            return database.xcom(self.dag_id, self.run_id, task_ids, key)
        return f"<{key} of {task_ids}>"

    def get_relevant_upstream_map_indexes(self, *_: Any, **__: Any) -> None:
        return None
