"""Sets up a process outside Airflow, such as the command. It imports nothing of Airflow's, and has to come first."""

from __future__ import annotations

import os

# What Airflow puts in a task's environment in place of its database's URL, under every executor.
BLOCKED_URL = "airflow-db-not-allowed:"


def set_up() -> None:
    """Let the Task SDK read connections and Variables from the database, and keep Airflow's own logging quiet."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"
    os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "WARNING")
    if is_database_blocked():
        # Importing Airflow would fail on the URL. This is how Airflow's own virtualenv tasks avoid that.
        os.environ["PYTHON_OPERATORS_VIRTUAL_ENV_MODE"] = "1"


def do_without_database() -> None:
    """Have the Task SDK look only in the environment and in secrets backends."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "client"


def is_database_blocked() -> bool:
    return os.environ.get("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "").startswith(BLOCKED_URL)


def is_in_task() -> bool:
    """A `BashOperator` with its own `env` passes on no URL, but still names the task."""
    return is_database_blocked() or "AIRFLOW_CTX_TASK_ID" in os.environ
