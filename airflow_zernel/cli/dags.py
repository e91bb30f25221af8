"""Finds the training tasks of DAGs, and their targets."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from airflow_zernel import targets
from airflow_zernel.bridge.dags import context_for, load_dags, may_expand, operator_class, shared_arguments
from airflow_zernel.cli.output import StderrLog
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.operators.base import JobOperator


def all_job_tasks() -> Iterator[Any]:
    for dag in load_dags(StderrLog()):
        yield from _job_tasks(dag).values()


def _job_tasks(dag: Any) -> dict[str, Any]:
    return {task.task_id: task for task in dag.tasks if issubclass(operator_class(task), JobOperator)}


def find_task(dag_id: str, task_id: str) -> Any:
    dag = next((dag for dag in load_dags(StderrLog()) if dag.dag_id == dag_id), None)
    if dag is None:
        raise BadSpec(f"There is no DAG {dag_id!r}. `airflow dags list` shows all DAGs.")
    tasks = _job_tasks(dag)
    if task_id not in tasks:
        raise BadSpec(f"DAG {dag_id!r} has no training task {task_id!r}. It has: {', '.join(tasks) or 'none'}.")
    return tasks[task_id]


def target_of(task: Any) -> Any:
    """Return a task's rendered target. A manifest's task has no `target`, so one is made from its arguments."""
    given = shared_arguments(task)
    if may_expand(task, {"target", "conn_id", "namespace"}):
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
