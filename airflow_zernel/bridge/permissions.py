"""The permission checks of Airflow's API server, which puts none in front of a plugin's routes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import requires_access_dag


def view_checks() -> list[Callable[..., Any]]:
    """Return the checks that Airflow's own API makes for the data in a view: a task instance and its XComs."""
    return [requires_access_dag("GET", each) for each in (DagAccessEntity.TASK_INSTANCE, DagAccessEntity.XCOM)]
