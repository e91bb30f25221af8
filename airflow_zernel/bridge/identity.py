"""Asks Airflow which deployment, task and attempt this is, and whether the task still wants its job."""

from __future__ import annotations

import time
import uuid
from typing import Any

from airflow.sdk import Variable
from airflow.sdk.execution_time.comms import GetTaskStates

from airflow_zernel.bridge import supervisor
from airflow_zernel.bridge.connections import lookups
from airflow_zernel.bridge.versions import conf
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.identity import Attempt, Task

DEPLOYMENT_VARIABLE = "zernel_deployment_id"
SETTLING_SECONDS = 3.0
STATE_TIMEOUT = 60.0
# States in which no attempt is following the job, and no retry is on its way. None follows a clear.
OVER = frozenset({None, "success", "failed", "skipped", "upstream_failed", "removed", "restarting"})


def deployment_id() -> str:
    """Return this Airflow's own id, and make one on first use. Staging and production share DAG and run ids."""
    while not (known := known_deployment_id()):
        began = time.monotonic()
        try:
            lookups.confirm_no_variable(DEPLOYMENT_VARIABLE)  # a new id would lose every job that is running
        except Unreachable:
            if known := known_deployment_id():
                break
            raise
        # Variables have no compare-and-swap. Tasks that race here all write, and then wait until the others have
        # written too, so that all read the last value.
        Variable.set(DEPLOYMENT_VARIABLE, uuid.uuid4().hex, "Names this Airflow's training jobs. Do not change it.")
        time.sleep(SETTLING_SECONDS + 3 * (time.monotonic() - began))
    return known


def known_deployment_id() -> str | None:
    return conf.get("zernel", "deployment_id", fallback="") or Variable.get(DEPLOYMENT_VARIABLE, default=None) or None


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
