"""What `[core] multi_team` changes for a task.

A team's Variables and connections are served only to its workers. No triggerer gets them, not even the team's own, and
a worker cannot tell them from global ones. From Airflow 3.3, only the team's own triggerer runs its triggers.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import TYPE_CHECKING

from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time.comms import GetXCom

from airflow_zernel.bridge import supervisor
from airflow_zernel.bridge.versions import conf
from airflow_zernel.core.identity import Task
from airflow_zernel.core.log import Log

if TYPE_CHECKING:
    from airflow.sdk import Context


def are_enabled(context: Context | None = None) -> bool:
    """A worker's own settings may not say so, but its task's team does."""
    return conf.getboolean("core", "multi_team", fallback=False) or bool(context and _team(context))


def may_have_team(context: Context) -> bool:
    """Whether the task belongs to a team. Airflow 3.2 has teams, but does not tell a task its own."""
    return bool(_team(context)) if hasattr(context.get("dag_run"), "team_name") else are_enabled()


def allow_deferral(context: Context, deferrable: bool | None, log: Log) -> bool:
    """Whether a training task may defer. A team's does so only if it asks to, since no triggerer may come for it."""
    if deferrable is False or not may_have_team(context):
        return deferrable is not False
    triggerer = f"`airflow triggerer --team-name {_team(context)}`" if _team(context) else "a triggerer"
    if deferrable:
        log.info(f"With [core] multi_team, this task needs {triggerer}, and a connection that belongs to no team.")
    else:
        log.info(
            "With [core] multi_team, this task waits on its worker. To free the worker, set deferrable=True. That "
            f"needs {triggerer}, and a connection that belongs to no team."
        )
    return bool(deferrable)


def falls_back_to_worker(context: Context, error: object, log: Log) -> bool:
    """Whether a task whose trigger has failed goes on waiting on its worker, which has the team's connections."""
    if falls_back := may_have_team(context):
        log.warning(f"{error}\nThis worker takes over: with [core] multi_team, no triggerer has a team's connections.")
    return falls_back


def is_of_another_team(task: Task) -> bool:
    """Ask from a worker. Airflow names no other task's team, but it refuses to serve another team's XComs."""
    if not are_enabled():
        return False
    try:
        supervisor.send(GetXCom(key="job", **task.model_dump(exclude={"deployment"})))
    except AirflowRuntimeError as error:
        if (error.error.detail or {}).get("status_code") == HTTPStatus.FORBIDDEN:
            return True
        raise
    return False


def _team(context: Context) -> str | None:
    return getattr(context.get("dag_run"), "team_name", None)
