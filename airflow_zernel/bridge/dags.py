"""Loads DAGs and makes the context for their templates, outside any task."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timezone
from types import SimpleNamespace
from typing import Any

import pendulum
from airflow.dag_processing.bundles.manager import DagBundlesManager
from airflow.sdk.execution_time import context as accessors
from airflow.sdk.execution_time import macros

from airflow_zernel.bridge import database
from airflow_zernel.bridge.versions import dag_bag
from airflow_zernel.core.log import Log


def load_dags(log: Log) -> Iterator[Any]:
    for bundle in DagBundlesManager().get_all_dag_bundles():
        bundle.initialize()
        bag = dag_bag(bundle)
        for file, error in bag.import_errors.items():
            log.info(f"{file} does not import: {error.strip().splitlines()[-1]}")
        yield from bag.dags.values()


def operator_class(task: Any) -> type:
    """Return the task's class, also if it is expanded."""
    return getattr(task, "operator_class", type(task))


def shared_arguments(task: Any) -> dict[str, Any]:
    """Return the arguments that are the same for all of the task's instances."""
    return dict(task.partial_kwargs if task.is_mapped else vars(task))


def may_expand(task: Any, names: set[str]) -> bool:
    """Whether any of these arguments may differ between the task's instances."""
    expanded = getattr(getattr(task, "expand_input", None), "value", {})
    return not isinstance(expanded, dict) or bool(expanded.keys() & names)


def context_for(task: Any, run_id: str | None = None, map_index: int = -1) -> dict[str, Any]:
    """Return the template context of an existing run, or of a new one in which no task has an output yet."""
    dag = task.dag
    run = database.dag_run(dag.dag_id, run_id) if run_id else _new_run(dag.dag_id)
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


def _new_run(dag_id: str) -> SimpleNamespace:
    now = pendulum.instance(datetime.now(timezone.utc).replace(microsecond=0))
    dates = dict.fromkeys(("logical_date", "run_after", "data_interval_start", "data_interval_end"), now)
    return SimpleNamespace(dag_id=dag_id, run_id=f"manual__{now.isoformat()}", conf={}, **dates)


class _TaskInstance:
    """The part of a task instance that templates and `XComArg`s use."""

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
