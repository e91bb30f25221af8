"""Asks Airflow which deployment, task and attempt this is, and whether the task still wants its job."""

from __future__ import annotations

import contextlib
import time
import uuid
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import Variable
from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time.comms import GetTaskStates

from airflow_zernel.bridge import supervisor, teams
from airflow_zernel.bridge.connections import lookups
from airflow_zernel.bridge.versions import conf
from airflow_zernel.core.errors import BadSpec, Refused, Unreachable
from airflow_zernel.core.identity import Attempt, Task

if TYPE_CHECKING:
    from airflow.sdk import Context

DEPLOYMENT_VARIABLE = "zernel_deployment_id"
SETTLING_SECONDS = 3.0
MEMORY_RETENTION = timedelta(days=365)  # longer than any job
SET_AN_ID = "Set [zernel] deployment_id on every part of Airflow, to a name such as production."
ID_IS_MISSING = (
    f"Airflow does not return the Variable {DEPLOYMENT_VARIABLE}, and this task may have a job under that id. If a "
    "secrets backend holds it, bring that back. If it was deleted, put it back, or clear the task to start anew."
)
STATE_TIMEOUT = 60.0
# States in which no attempt is following the job, and no retry is on its way. None follows a clear.
OVER = frozenset({None, "success", "failed", "skipped", "upstream_failed", "removed", "restarting"})


def own_task(context: Context, *, is_retry: bool, is_resumed: bool) -> Task:
    """Return the task that is running, with the deployment id under which its job is, or will be.

    Airflow answers "not found" for a Variable whose secrets backend is down, and a new id would give the task a second
    job. So a retry or a resumed task keeps the id that it began with, or else makes none.
    """
    ti = context["ti"]
    if configured := _configured_id():
        return task_of(ti, configured)
    remembered = _recall(context) if is_retry or is_resumed else ""  # after a clear, the Variable counts again
    if remembered:
        return task_of(ti, remembered)
    if remembered is None or is_resumed:
        if not (deployment := _fetch_id()):
            raise Unreachable(ID_IS_MISSING)
    else:
        deployment = deployment_id(context)
    _remember(context, deployment)
    return task_of(ti, deployment)


def deployment_id(context: Context | None = None) -> str:
    """Return this Airflow's own id, and make one on first use. Staging and production share DAG and run ids."""
    began = time.monotonic()
    if known := existing_id(context):
        return known
    # Variables have no compare-and-swap. Tasks that race here all write, and then wait until the others have written
    # too, so that all read the last value.
    Variable.set(DEPLOYMENT_VARIABLE, uuid.uuid4().hex, "Names this Airflow's training jobs. Do not change it.")
    time.sleep(SETTLING_SECONDS + 3 * (time.monotonic() - began))
    if made := _fetch_id():
        return made
    raise BadSpec(f"This task wrote the Variable {DEPLOYMENT_VARIABLE}, and cannot read it back. {SET_AN_ID}")


def existing_id(context: Context | None = None) -> str | None:
    """Return the id, or None if this Airflow has none yet.

    With teams, nobody can tell that: a team's Variable is hidden from the others, whose writes still replace its value.
    """
    if not (known := _fetch_id()) and teams.are_enabled(context):
        raise BadSpec(
            f"With [core] multi_team, no task makes a deployment id, and this one can see none. {SET_AN_ID} If a team "
            f"has the Variable {DEPLOYMENT_VARIABLE} already, use its value."
        )
    return known


def known_deployment_id() -> str | None:
    return _configured_id() or Variable.get(DEPLOYMENT_VARIABLE, default=None) or None


def task_of(ti: Any, deployment: str) -> Task:
    map_index = -1 if ti.map_index is None else ti.map_index
    return Task(deployment=deployment, dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=map_index)


def attempt_of(ti: Any) -> Attempt:
    return Attempt(id=str(ti.id), try_number=ti.try_number, max_tries=ti.max_tries)


def task_state(task: Task) -> str | None:
    """Return the task's state, on a worker. It is also None for a task whose run was deleted."""
    return _state_in(supervisor.send(_query(task)), task)


async def atask_state(task: Task) -> str | None:
    """Return the task's state in a triggerer, where a thread that waits for an answer would hold up a shutdown."""
    return _state_in(await supervisor.send_from_trigger(_query(task), STATE_TIMEOUT), task)


def _configured_id() -> str:
    return conf.get("zernel", "deployment_id", fallback="") or ""


def _fetch_id() -> str | None:
    """Return None only if Airflow says that there is no such Variable."""
    if known := known_deployment_id():
        return known
    try:
        lookups.confirm_no_variable(DEPLOYMENT_VARIABLE)
    except Unreachable:
        if known := known_deployment_id():  # another task has just made it
            return known
        raise
    return None


def _recall(context: Context) -> str | None:
    """Return the id of an earlier try, "" if none got that far, or None if we cannot tell, as before Airflow 3.3."""
    try:
        return str(context["task_state_store"].get(DEPLOYMENT_VARIABLE, ""))
    except (KeyError, AirflowRuntimeError):
        return None


def _remember(context: Context, deployment: str) -> None:
    with contextlib.suppress(KeyError, AirflowRuntimeError):  # the Variable still has it
        context["task_state_store"].set(DEPLOYMENT_VARIABLE, deployment, retention=MEMORY_RETENTION)


def _query(task: Task) -> GetTaskStates:
    return GetTaskStates(dag_id=task.dag_id, task_ids=[task.task_id], run_ids=[task.run_id], map_index=task.map_index)


def _state_in(response: Any, task: Task) -> str | None:
    """Only an empty answer means that the task is gone. One that we cannot read is no answer."""
    if not any(response.task_states.values()):
        return None
    key = task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"
    try:
        state: str | None = response.task_states[task.run_id][key]
    except KeyError:
        raise Refused(f"Airflow's answer does not name the task {key!r}: {response.task_states!r}") from None
    return state
