"""Sets up a process outside Airflow, such as the command. It imports nothing of Airflow's, and has to come first."""

from __future__ import annotations

import os


def act_as_server() -> None:
    """Let the Task SDK read connections and Variables from the database, and keep Airflow's own logging quiet."""
    os.environ["_AIRFLOW_PROCESS_CONTEXT"] = "server"
    os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "WARNING")
