"""A stand-in for Airflow's task runner, which runs the real operator in this process for a tenth of the cost.

The operator, the backends and the nodes are real. For a scheduler or a triggerer, use the `airflow` fixture.
"""

import json
import secrets
import textwrap
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import uuid6
from airflow.sdk import DAG
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time import comms, task_runner
from airflow.sdk.execution_time.context import OutletEventAccessors

from airflow_zernel import ZernelTrainOperator
from airflow_zernel.exceptions import TrainingFailed
from tests.support.waiting import wait_until


class Runner:
    """Also answers the questions that a task puts to Airflow."""

    def __init__(self, folder, monkeypatch):
        self.folder = folder  # the DAG file's
        self.connections, self.variables, self.tries = {}, {}, []
        monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", self, raising=False)
        monkeypatch.setenv("AIRFLOW__ZERNEL__DEPLOYMENT_ID", f"test-{secrets.token_hex(4)}")

    def add_connection(self, conn_id, conn_type, extra=None, **fields):
        self.connections[conn_id] = {"conn_type": conn_type, "extra": json.dumps(extra or {}), **fields}
        return conn_id

    def write(self, name, text):
        """Put a file beside the DAG, and return its name."""
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))
        return name

    def start(self, source=None, operator=ZernelTrainOperator, **arguments):
        """Start a task's first try in a thread. `source` is the text of its script."""
        if source is not None:
            arguments["script"] = self.write(f"train_{secrets.token_hex(3)}.py", source)
        return Try(self, operator, {"task_id": "train", "deferrable": False, **arguments}, secrets.token_hex(4))

    def run(self, source=None, **arguments):
        """Run a task to its end, whichever that is."""
        return self.start(source, **arguments).wait()

    def close(self):
        for attempt in self.tries:
            if not attempt.done:
                attempt.mark("failed").wait()

    def send(self, msg):
        if isinstance(msg, comms.GetConnection):
            fields = self.connections.get(msg.conn_id)
            if fields is None:
                return comms.ErrorResponse(error=ErrorType.CONNECTION_NOT_FOUND)
            empty = dict.fromkeys(("host", "schema", "login", "password", "port"))
            return comms.ConnectionResult(conn_id=msg.conn_id, **{**empty, **fields})
        if isinstance(msg, comms.GetVariable):
            if msg.key not in self.variables:
                return comms.ErrorResponse(error=ErrorType.VARIABLE_NOT_FOUND)
            return comms.VariableResult(key=msg.key, value=self.variables[msg.key])
        if isinstance(msg, comms.PutVariable):
            self.variables[msg.key] = msg.value
        if isinstance(msg, comms.SetXCom):
            self._newest_try(msg.run_id).xcoms[msg.key] = msg.value
        if isinstance(msg, comms.GetXCom):
            return comms.XComResult(key=msg.key, value=self._newest_try(msg.run_id).xcoms.get(msg.key))
        if isinstance(msg, comms.GetTaskStates):
            newest = self._newest_try(msg.run_ids[0])
            return comms.TaskStatesResult(task_states={newest.run_id: {newest.task_id: newest.state}})
        return None

    async def asend(self, msg):
        return self.send(msg)

    def _newest_try(self, run_id):
        return [attempt for attempt in self.tries if attempt.run_id == run_id][-1]


class Try:
    """One try of a task. It is its own task instance."""

    dag_id, map_index = "in_process", -1

    def __init__(self, runner, operator, arguments, run_id, try_number=1, max_tries=None):
        self._runner, self._class, self._arguments = runner, operator, arguments
        self.id, self.run_id, self.task_id = uuid6.uuid7(), run_id, arguments["task_id"]
        self.try_number = try_number
        self.max_tries = arguments.get("retries", 0) if max_tries is None else max_tries
        self.state, self.xcoms, self.entries = "running", {}, []

        dag = DAG(self.dag_id)
        dag.fileloc = str(runner.folder / "dag.py")
        self.operator = operator(dag=dag, **arguments)
        self.operator._cached_logger = SimpleNamespace(
            **dict.fromkeys(("debug", "info", "warning", "error"), self._note)
        )
        self._outcome = Future()
        runner.tries.append(self)
        threading.Thread(target=self._execute, daemon=True).start()

    @property
    def done(self):
        return self._outcome.done()

    @property
    def log(self):
        return "".join(f"{entry}\n" for entry in list(self.entries))

    @property
    def value(self):
        """What the task returned. It must have succeeded."""
        assert self.error is None, f"the task failed: {self.error!r}\n{self.log[-5000:]}"
        return self._outcome.result()

    @property
    def error(self):
        return self.wait()._outcome.exception()

    @property
    def diagnosis(self):
        """Why the task failed. It must have."""
        assert isinstance(self.error, TrainingFailed), f"the task ended with {self.error!r}\n{self.log[-5000:]}"
        return self.error.diagnosis

    def wait(self, timeout=240):
        wait_until(lambda: self.done, lambda: f"the task to end. Its log ends:\n{self.log[-5000:]}", timeout, 0.05)
        return self

    def wait_for_log(self, text, count=1, timeout=120):
        __tracebackhide__ = True
        wait_until(lambda: self.done or self.log.count(text) >= count, lambda: f"{text!r} in:\n{self.log}", timeout)
        assert self.log.count(text) >= count, f"the task ended ({self.error!r}) without {text!r}:\n{self.log[-5000:]}"
        return self

    def mark(self, state):
        """Change the task's state and signal its worker, as Airflow does."""
        self.state = state
        return self.drain()

    def drain(self):
        """Signal the worker, with no change of state."""
        wait_until(lambda: self.done or self.operator._execution, "the task to start")
        self.operator.on_kill()
        return self

    def retry(self, **changes):
        return self._next(changes, self.max_tries)

    def clear(self, **changes):
        return self._next(changes, self.try_number + self._arguments.get("retries", 0))

    def xcom_push(self, key, value):
        self.xcoms[key] = json.loads(json.dumps(value, allow_nan=False))

    def _next(self, changes, max_tries):
        arguments = {**self._arguments, **changes}
        return Try(self._runner, self._class, arguments, self.run_id, self.try_number + 1, max_tries)

    def _note(self, message, *arguments):
        self.entries.append(message % arguments if arguments else message)

    def _execute(self):
        context = {"ti": self, "task_instance": self, "task": self.operator, "run_id": self.run_id, "ds": "2030-01-02"}
        self.context = context
        context["outlet_events"] = self.outlet_events = OutletEventAccessors()
        try:
            self.operator.render_template_fields(context)
            self._outcome.set_result(self.operator.execute(context))
        except BaseException as error:
            self._outcome.set_exception(error)
