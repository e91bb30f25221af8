"""Starts Airflow's four components, and talks to them through the REST API and the database."""

import json
import os
import secrets
import sys
import textwrap
from functools import cached_property
from pathlib import Path

import httpx
import sqlalchemy

from tests.support import database, workspace
from tests.support.airflow import settings
from tests.support.airflow.runs import Dag
from tests.support.airflow.triggerer import Triggerer
from tests.support.commands import run_command
from tests.support.daemons import Daemon

PROGRAMS = Path(sys.executable).parent


class Airflow:
    """A deployment. One with a `prefix` stands beside the shared one, with its own database, folders and processes."""

    def __init__(self, prefix="", programs=PROGRAMS):
        self._prefix, self._programs = prefix, programs
        self.home = workspace.folder(f"{prefix}airflow")
        self.dags_folder = self.home / "dags"
        self.triggerer = Triggerer(self, "triggerer")
        self.second_triggerer = Triggerer(self, "second-triggerer", normally_running=False)
        self.runs = []  # Those that the current test triggered.

    def start(self, private_home=True):
        variables = settings.variables(self.home, workspace.free_port(), database.start(self._prefix))
        variables["PATH"] = f"{self._programs}{os.pathsep}{os.environ['PATH']}"
        if private_home:
            variables["HOME"] = str(workspace.folder(f"{self._prefix}home"))
        (self.home / "variables.json").write_text(json.dumps(variables))
        self.dags_folder.mkdir()
        (self.dags_folder / ".airflowignore").write_text(r"^[^/]+/(?!dag\.py$)" + "\n")
        self.cli("airflow", "db", "migrate", timeout=240)
        self.start_services()

    def start_services(self):
        schedulers, processors = self.job_ids("SchedulerJob"), self.job_ids("DagProcessorJob")
        server = self.launch("api-server", "api-server")
        scheduler = self.launch("scheduler", "scheduler", "--skip-serve-logs")
        processor = self.launch("dag-processor", "dag-processor")
        self.triggerer.start()
        self.services = [server, scheduler, processor, self.triggerer]
        scheduler.wait_for(lambda: self.job_ids("SchedulerJob") - schedulers, "the scheduler")
        processor.wait_for(lambda: self.job_ids("DagProcessorJob") - processors, "the DAG processor")
        server.wait_for(self._answers, "the API server")

    def stop_services(self):
        """Stop all but the database. The workers are the scheduler's children, and end with it."""
        assert self._prefix, "other tests use the shared Airflow"
        for name in ("triggerer", "scheduler", "dag-processor", "api-server"):
            self.daemon(name).stop()

    def close(self):
        try:
            self.stop_services()
        finally:
            database.stop(self.daemon("postgres"))

    def daemon(self, name):
        return Daemon(self._prefix + name)

    def launch(self, name, *arguments):
        daemon = self.daemon(name)
        daemon.start(self._programs / "airflow", *arguments, env=self.env, cwd=self.home)
        return daemon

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
        passwords = json.loads((self.home / "simple_auth_manager_passwords.json.generated").read_text())
        fresh_connections = httpx.Limits(max_keepalive_connections=0)  # The server closes idle ones under us.
        client = httpx.Client(base_url=self.url, timeout=60, trust_env=False, limits=fresh_connections)
        login = client.post("/auth/token", json={"username": "admin", "password": passwords["admin"]})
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

    @cached_property
    def _engine(self):
        return sqlalchemy.create_engine(self.env["AIRFLOW__DATABASE__SQL_ALCHEMY_CONN"])

    def _answers(self):
        try:
            return httpx.get(f"{self.url}/api/v2/monitor/health", trust_env=False).is_success
        except httpx.TransportError:
            return False
