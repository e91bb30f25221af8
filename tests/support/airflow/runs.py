"""A DAG and its runs."""

import secrets
from datetime import datetime, timezone

from tests.support.airflow.tasks import Task, wait_for_state


class Dag:
    def __init__(self, airflow, dag_id, folder):
        self.airflow, self.dag_id, self.folder = airflow, dag_id, folder

    def is_parsed(self):
        file = f"%{self.folder.name}/dag.py"
        for error in self.airflow.sql("SELECT stacktrace FROM import_error WHERE filename LIKE :file", file=file):
            raise AssertionError(f"the DAG file does not import:\n{error.stacktrace}")
        return self.airflow.sql(
            "SELECT 1 FROM dag JOIN serialized_dag USING (dag_id) WHERE dag_id = :id AND dag.fileloc LIKE :file",
            id=self.dag_id,
            file=file,
        )

    def trigger(self, conf=None, run_id=None, logical_date="now"):
        run = Run(self, run_id or f"run_{secrets.token_hex(4)}")
        if logical_date == "now":
            logical_date = datetime.now(timezone.utc).isoformat()
        body = {"dag_run_id": run.run_id, "conf": conf or {}, "logical_date": logical_date}
        self.airflow.api("POST", f"/dags/{self.dag_id}/dagRuns", body)
        self.airflow.runs.append(run)
        return run

    def pause(self):
        self.airflow.api("PATCH", f"/dags/{self.dag_id}", {"is_paused": True})

    def unpause(self):
        self.airflow.api("PATCH", f"/dags/{self.dag_id}", {"is_paused": False})


class Run:
    def __init__(self, dag, run_id):
        self.airflow, self.dag, self.dag_id, self.run_id = dag.airflow, dag, dag.dag_id, run_id
        self.path = f"/dags/{self.dag_id}/dagRuns/{run_id}"

    def __repr__(self):
        return f"{self.dag_id}/{self.run_id}"

    def rows(self, table):
        """This run's rows in a table of Airflow's database."""
        statement = f"SELECT * FROM {table} WHERE dag_id = :dag AND run_id = :run"
        return self.airflow.sql(statement, dag=self.dag_id, run=self.run_id)

    @property
    def state(self):
        return next((row.state for row in self.rows("dag_run")), None)

    def wait(self, *states, timeout=180):
        """Wait for one of `states`, by default `success`. Fail at once if the run ends in another."""
        __tracebackhide__ = True
        wait_for_state(self, lambda: self.state, states, timeout)
        return self

    def task(self, task_id, map_index=-1):
        return Task(self, task_id, map_index)

    def tasks(self):
        return [self.task(*key) for key in sorted((row.task_id, row.map_index) for row in self.rows("task_instance"))]

    def mark(self, state):
        self.airflow.api("PATCH", self.path, {"state": state})

    def clear(self):
        self.airflow.api("POST", f"{self.path}/clear", {"dry_run": False})

    def delete(self):
        self.airflow.api("DELETE", self.path)
