"""Tells a missing Variable or connection from one that could not be fetched, which the Task SDK does not."""

from __future__ import annotations

from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import GetConnection, GetVariable

from airflow_zernel.core.errors import Refused


def confirm_no_variable(key: str) -> None:
    _confirm(f"the Variable {key!r}", GetVariable(key=key), ErrorType.VARIABLE_NOT_FOUND)


def confirm_no_connection(conn_id: str) -> None:
    _confirm(f"the connection {conn_id!r}", GetConnection(conn_id=conn_id), ErrorType.CONNECTION_NOT_FOUND)


def _confirm(what: str, request: GetVariable | GetConnection, missing: ErrorType) -> None:
    comms = getattr(task_runner, "SUPERVISOR_COMMS", None)
    if comms is None:  # the command reads the database itself
        return
    try:
        answer = comms.send(request)
    except AirflowRuntimeError as error:
        answer = error.error
    if getattr(answer, "error", None) != missing:
        raise Refused(f"Airflow's API server did not return {what}. A retry may succeed.")
