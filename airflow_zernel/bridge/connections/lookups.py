"""Tells a missing Variable or connection from one that could not be fetched, which the Task SDK does not.

While a secrets backend is down, Airflow says that whatever it holds does not exist.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import task_runner
from airflow.sdk.execution_time.comms import GetConnection, GetVariable
from airflow.sdk.execution_time.supervisor import ensure_secrets_backend_loaded

from airflow_zernel.core.errors import NotDefined, Unreachable, ZernelError


def confirm_no_variable(key: str) -> None:
    """Raise `Unreachable` unless the API server says that there is none."""
    _confirm(f"the Variable {key!r}", GetVariable(key=key), ErrorType.VARIABLE_NOT_FOUND)


def confirm_no_connection(conn_id: str) -> None:
    _confirm(f"the connection {conn_id!r}", GetConnection(conn_id=conn_id), ErrorType.CONNECTION_NOT_FOUND)


def missing_variable(key: str, message: str) -> ZernelError:
    """Return the error for a Variable that Airflow did not give. `message` is for one that seems not to exist."""
    confirm_no_variable(key)
    return _error(f"the Variable {key!r}", message, lambda backend: backend.get_variable(key=key))


def missing_connection(conn_id: str, message: str) -> ZernelError:
    confirm_no_connection(conn_id)
    return _error(f"the connection {conn_id!r}", message, lambda backend: backend.get_connection(conn_id=conn_id))


def _confirm(what: str, request: GetVariable | GetConnection, missing: ErrorType) -> None:
    comms = getattr(task_runner, "SUPERVISOR_COMMS", None)
    if comms is None:  # the command reads the database itself
        return
    try:
        answer = comms.send(request)
    except AirflowRuntimeError as error:
        answer = error.error
    if getattr(answer, "error", None) != missing:
        raise Unreachable(f"Airflow's API server did not return {what}.")


def _error(what: str, message: str, look_up: Callable[[Any], Any]) -> ZernelError:
    """Ask this machine's own backends again, since Airflow drops their errors."""
    for backend in ensure_secrets_backend_loaded():
        try:
            if look_up(backend) is not None:
                return Unreachable(f"Airflow did not return {what} at first.")
        except Exception as error:  # Its text may hold an address or a token.
            name = type(backend).__name__
            return Unreachable(f"Airflow cannot look up {what}: {name} fails with {type(error).__name__}.")
    return NotDefined(message, what)
