"""What the command reads from Airflow's database."""

from __future__ import annotations

from typing import Any

from airflow.models import DagRun, TaskInstance
from airflow.models.xcom import XComModel
from airflow.sdk.execution_time.xcom import XCom
from airflow.utils.session import create_session
from sqlalchemy import select
from sqlalchemy.exc import SQLAlchemyError

from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.core.identity import Task


def task_state(task: Task) -> str | None:
    """None also for a task whose run was deleted."""
    row = _first(TaskInstance, **task.model_dump(exclude={"deployment"}))
    return str(row.state) if row and row.state else None


def dag_run(dag_id: str, run_id: str) -> Any:
    if run := _first(DagRun, dag_id=dag_id, run_id=run_id):
        return run
    raise BadSpec(f"--run-id: DAG {dag_id!r} has no run {run_id!r}.")


def xcom(dag_id: str, run_id: str, task_id: str, key: str) -> Any:
    if row := _first(XComModel, dag_id=dag_id, run_id=run_id, task_id=task_id, key=key):
        return XCom.deserialize_value(type(row)(value=XComModel.deserialize_value(row)))
    raise BadSpec(f"--run-id: task {task_id!r} has not given its {key!r} in run {run_id!r} yet.")


def _first(model: Any, **columns: Any) -> Any:
    try:
        with create_session() as session:
            row = session.scalars(select(model).filter_by(**columns).limit(1)).first()
            session.expunge_all()
            return row
    except SQLAlchemyError as error:
        raise Refused(f"Cannot read Airflow's database. Run this where `airflow dags list` works. {error}") from None
