"""One task instance: what it shows, and what a user or a fault can do to it."""

import re
import signal
from urllib.parse import quote

import psutil
from cryptography.fernet import Fernet

from tests.support.airflow import logs
from tests.support.waiting import wait_until

FINAL_STATES = {"success", "failed", "skipped", "upstream_failed", "removed"}


def wait_for_state(subject, read_state, states, timeout):
    __tracebackhide__ = True
    wanted = states or ("success",)

    def reached():
        state = read_state()
        assert state in wanted or state not in FINAL_STATES, f"{subject} ended as {state}, not as one of {wanted}"
        return state in wanted

    wait_until(reached, lambda: f"{subject} to be one of {wanted}; it is {subject.state}", timeout)


class Task:
    def __init__(self, run, task_id, map_index):
        self.airflow, self.run, self.task_id, self.map_index = run.airflow, run, task_id, map_index
        self._path = f"{run.path}/taskInstances/{task_id}"
        self._instance_path = self._path if map_index < 0 else f"{self._path}/{map_index}"

    def __repr__(self):
        return f"{self.run}/{self.task_id}" + (f"[{self.map_index}]" if self.map_index >= 0 else "")

    def row(self):
        """The `task_instance` row, or None."""
        key = (self.task_id, self.map_index)
        return next((row for row in self.run.rows("task_instance") if (row.task_id, row.map_index) == key), None)

    @property
    def state(self):
        return getattr(self.row(), "state", None)

    @property
    def try_number(self):
        return self.row().try_number

    @property
    def id(self):
        return self.airflow.api("GET", self._instance_path)["id"]

    def wait(self, *states, try_number=0, timeout=180):
        """Wait for one of `states`, by default `success`, in try `try_number` or later.

        Fail at once if the task ends in another.
        """
        __tracebackhide__ = True

        def read_state():
            row = self.row()
            return row.state if row and row.try_number >= try_number else "not yet at that try"

        wait_for_state(self, read_state, states, timeout)
        return self

    def wait_until_its_worker_has_left(self, try_number):
        """Airflow fails a task that resumes before the scheduler has heard that it deferred."""
        self.wait("deferred", try_number=try_number)
        # Not "TaskInstance Finished", which the scheduler leaves out if another process has locked the task's row.
        heard = re.compile(rf"executor event with state success .*'{self.run.dag_id}', .* try_number={try_number},")
        deferrals = max(1, self.log(try_number).count("Pausing task as DEFERRED"))
        scheduler = self.airflow.daemon("scheduler")
        wait_until(lambda: len(heard.findall(scheduler.log())) >= deferrals, "the executor's word", 180)

    def log(self, try_number=None):
        """The worker's and the triggers' lines, in order of time, of one try or of all."""
        return logs.text(self.log_records(try_number))

    def log_records(self, try_number=None):
        prefix = f"attempt={try_number}.log" if try_number else "attempt="
        return logs.records(self.airflow.log_files(self._log_folder, prefix))

    def log_page(self, try_number=None):
        """The text of the log page of one try, by default the latest: only what the API server can find."""
        # One answer has all there is. Airflow 3.1 answers its continuation token with the same lines again.
        path = f"{self._path}/logs/{try_number or self.try_number}"
        return logs.text(self.airflow.api("GET", path, map_index=self.map_index)["content"])

    def wait_for_log(self, text, try_number=None, timeout=180):
        """Give up early if the task ends without it, allowing for lines that are still on their way."""
        __tracebackhide__ = True
        what = f"{text!r} in the log of {self}"
        wait_until(lambda: text in self.log(try_number) or self.state in FINAL_STATES, what, timeout)
        wait_until(lambda: text in self.log(try_number), f"{what}, which has ended", 45)
        return self

    def xcom(self, key="return_value"):
        """The XCom's value, or None."""
        path = f"/api/v2{self._path}/xcomEntries/{quote(key, safe='')}"
        response = self.airflow.http.get(path, params={"map_index": self.map_index, "stringify": False})
        return None if response.status_code == 404 else response.raise_for_status().json()["value"]

    def xcoms(self):
        entries = self.airflow.api("GET", f"{self._path}/xcomEntries", limit=100)["xcom_entries"]
        return {entry["key"]: self.xcom(entry["key"]) for entry in entries if entry["map_index"] == self.map_index}

    def rendered_fields(self):
        return self.airflow.api("GET", self._instance_path)["rendered_fields"]

    def trigger_row(self):
        """The `trigger` row as a dict, with `kwargs` as decrypted JSON text; None unless the task is deferred."""
        rows = self.airflow.sql('SELECT * FROM "trigger" WHERE id = :id', id=getattr(self.row(), "trigger_id", None))
        if not rows:
            return None
        row = rows[0]._asdict()
        if not row["kwargs"].startswith("{"):  # Not every version of Airflow encrypts them.
            row["kwargs"] = Fernet(self.airflow.env["AIRFLOW__CORE__FERNET_KEY"]).decrypt(row["kwargs"]).decode()
        return row

    def mark(self, state):
        self.airflow.api("PATCH", self._instance_path, {"new_state": state})

    def clear(self):
        task = self.task_id if self.map_index < 0 else [self.task_id, self.map_index]
        body = {"dry_run": False, "only_failed": False, "dag_run_id": self.run.run_id, "task_ids": [task]}
        self.airflow.api("POST", f"/dags/{self.run.dag_id}/clearTaskInstances", body)

    def worker(self):
        """The process that runs the task's code. Its parent is Airflow's supervisor."""
        row = self.row()
        assert row.state == "running", f"{self} is {row.state}, so it has no worker"
        process = psutil.Process(row.pid)
        assert process in self.airflow.daemon(self.airflow.runs_tasks).processes(), f"the worker of {self} has gone"
        return process

    def kill_worker(self, signal_number=signal.SIGKILL):
        self.worker().send_signal(signal_number)

    @property
    def _log_folder(self):
        folder = f"dag_id={self.run.dag_id}/run_id={self.run.run_id}/task_id={self.task_id}"
        return folder if self.map_index < 0 else f"{folder}/map_index={self.map_index}"
