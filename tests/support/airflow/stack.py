"""Starts Airflow's parts, and talks to them through the REST API and the database."""

import json
import os
import secrets
import sys
import textwrap
import weakref
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

import httpx
import sqlalchemy

from tests.support import database, workspace
from tests.support.airflow import logs
from tests.support.airflow.components import ApiServer, JobRunner
from tests.support.airflow.runs import Dag
from tests.support.airflow.secrets_backend import SecretsBackend
from tests.support.airflow.settings import as_variables, common_settings
from tests.support.commands import run_command
from tests.support.daemons import Daemon

PROGRAMS = Path(sys.executable).parent
IMPORTABLE = Path(__file__).with_name("importable")


class Airflow:
    """A deployment on one disk, with LocalExecutor. Each `prefix` has its own database, folders and processes."""

    instances: ClassVar = weakref.WeakSet()
    address = "127.0.0.1"  # Where its servers listen.
    commands = MappingProxyType(
        {
            "api-server": ["api-server"],
            "scheduler": ["scheduler", "--skip-serve-logs"],
            "dag-processor": ["dag-processor"],
            "triggerer": ["triggerer", "--skip-serve-logs"],
            "second-triggerer": ["triggerer", "--skip-serve-logs"],
        }
    )
    runs_tasks = "scheduler"  # The part whose descendants run the tasks.

    def __init__(self, prefix="", programs=PROGRAMS):
        self._prefix, self._programs = prefix, programs
        self.home = workspace.folder(f"{prefix}airflow")
        self.dags_folder = self.home / "dags"
        self.passwords_file = workspace.folder(f"{prefix}auth") / "passwords.json"
        self.secrets = SecretsBackend(workspace.folder(f"{prefix}secrets"), self.commands)
        self.api_server = ApiServer(self, "api-server")
        self.scheduler = JobRunner(self, "scheduler", "SchedulerJob")
        self.triggerer = JobRunner(self, "triggerer", "TriggererJob")
        self.second_triggerer = JobRunner(self, "second-triggerer", "TriggererJob", normally_running=False)
        processor = JobRunner(self, "dag-processor", "DagProcessorJob")
        self.services = [self.api_server, self.scheduler, processor, self.triggerer]
        self.runs = []  # Those that the current test triggered.
        self.instances.add(self)

    def start(self, private_home=True, settings=None):
        """`settings` are added to Airflow's configuration, as in `{"core": {"multi_team": True}}`."""
        common = common_settings(self.address, workspace.free_port(), self.passwords_file)
        variables = {
            **as_variables(common, self.secrets.settings(), *self._start_backing_services(), settings or {}),
            **self._more_variables(),
            "AIRFLOW_HOME": str(self.home),
            "AWS_EC2_METADATA_DISABLED": "true",
            "OMP_NUM_THREADS": "1",
            "PATH": f"{self._programs}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(IMPORTABLE), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
        }
        if private_home:
            variables["HOME"] = str(workspace.folder(f"{self._prefix}home"))
        (self.home / "variables.json").write_text(json.dumps(variables))
        self.dags_folder.mkdir()
        (self.dags_folder / ".airflowignore").write_text(r"^[^/]+/(?!dag\.py$)" + "\n")
        self._prepare_database()
        self.start_services()

    def start_services(self):
        for wait in [service.launch() for service in self.services]:
            wait()

    def stop_services(self):
        """Stop all but the database. LocalExecutor's workers are the scheduler's children, and end with it."""
        assert self._prefix, "other tests use the shared Airflow"
        for part in reversed(self.commands):
            self.daemon(part).stop()

    def close(self):
        assert self._prefix, "other tests use the shared Airflow"
        for part in self.commands:
            self.daemon(part).kill()
        database.stop(self.daemon("postgres"))

    def daemon(self, name):
        return Daemon(self._prefix + name)

    def launch(self, part, env=None):
        variables = {**self.env, "ZERNEL_TEST_PART": part, **(env or {})}
        self.daemon(part).start(*self._command(part), env=variables, cwd=self.home)

    @cached_property
    def env(self):
        """Without the deployment id of a `runner`, which a test may have beside this stack."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW__ZERNEL__")}
        return {**inherited, **json.loads((self.home / "variables.json").read_text())}

    @property
    def url(self):
        return self.env["AIRFLOW__API__BASE_URL"]

    def cli(self, *command, env=None, **options):
        """Run a command, such as `airflow` or `airflow-zernel`, in the stack's environment."""
        return run_command(*command, **{"cwd": self.home, "env": {**self.env, **(env or {})}, **options})

    def api(self, method, path, body=None, **query):
        """Call the REST API, with `path` below /api/v2, and return its JSON."""
        response = self.http.request(method, f"/api/v2{path}", json=body, params=query)
        assert response.is_success, f"{method} {path} answered {response.status_code}: {response.text}"
        return response.json() if response.content else None

    @cached_property
    def http(self):
        """A client that is logged in as the administrator."""
        return self.log_in("admin", json.loads(self.passwords_file.read_text())["admin"])

    def log_in(self, username, password):
        fresh_connections = httpx.Limits(max_keepalive_connections=0)  # The server closes idle ones under us.
        client = httpx.Client(base_url=self.url, timeout=60, trust_env=False, limits=fresh_connections)
        login = client.post("/auth/token", json={"username": username, "password": password})
        client.headers["Authorization"] = f"Bearer {login.raise_for_status().json()['access_token']}"
        return client

    def sql(self, statement, **values):
        """Rows of Airflow's database. Polling it costs far less than polling the API."""
        with self._engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(statement), values)
            return result.all() if result.returns_rows else []

    def job_ids(self, job_type):
        return {row.id for row in self.sql("SELECT id FROM job WHERE job_type = :type", type=job_type)}

    def add_connection(self, conn_id, conn_type, extra=None, **fields):
        body = {"connection_id": conn_id, "conn_type": conn_type, "extra": json.dumps(extra or {}), **fields}
        self.api("POST", "/connections", body)
        return conn_id

    def add_bed_connection(self, conn_id, **fields):
        self.add_connection(conn_id, **fields)

    def add_variable(self, key, value):
        self.api("POST", "/variables", {"key": key, "value": value})
        return key

    def write_dag(self, source, files=None, dag_id=None):
        """Write a DAG file, with `files` beside it, in a new folder and wait until it is parsed.

        Without `dag_id`, the source gets a unique one in the global `DAG_ID`.
        """
        source = textwrap.dedent(source)
        if dag_id is None:
            dag_id = f"dag_{secrets.token_hex(4)}"
            source = f"DAG_ID = {dag_id!r}\n{source}"
        dag = Dag(self, dag_id, self.dags_folder / f"{dag_id}-{secrets.token_hex(2)}")
        for name, content in {**(files or {}), "dag.py.new": source}.items():
            path = dag.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        (dag.folder / "dag.py.new").rename(dag.folder / "dag.py")
        self.daemon("dag-processor").wait_for(dag.is_parsed, f"the DAG {dag_id} to be parsed")
        return dag

    def log_files(self, folder, prefix):
        """Return the lines of each log file whose name begins so, by its name. `folder` is below the log folder."""
        return logs.read_files(self.home / "logs" / folder, prefix)

    @cached_property
    def _engine(self):
        return sqlalchemy.create_engine(self.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"])

    def _start_backing_services(self):
        """Start what Airflow depends on, and return the layers of settings that lead to it."""
        return [{"database": {"sql_alchemy_conn": database.start(self._prefix)}}]

    def _more_variables(self):
        return {}

    def _prepare_database(self):
        self.cli("airflow", "db", "migrate", timeout=400)

    def _command(self, part):
        return [self._programs / "airflow", *self.commands[part]]
