"""Every service of compose.yaml as a plain process, with its own command and settings, inside the test bed."""

import json
import os
import re
import shutil
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.docker import stack
from tests.docker.stack import DOCKER, SERVICES
from tests.support import database, workspace
from tests.support.commands import run_command
from tests.support.daemons import Daemon
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long
EXAMPLES = ["digits_retraining", "evaluate_while_training", "nightly_retraining", "ssh_pool", "sweep"]


def start_postgres(keys, cleanup):
    """What the PostgreSQL image makes of its settings: a user with that password, and a database of the same name."""
    user, programs = SERVICES["postgres"]["environment"]["POSTGRES_USER"], database.postgres_programs()
    home = workspace.folder("stack-postgres")
    shutil.copy(keys / "postgres/password", home)
    run_command("chown", "-R", "nobody", home)
    options = {"cwd": home, "user": "nobody"}
    run_command(programs / "initdb", *f"-D data -U {user} -A password --pwfile password -E UTF8 -N".split(), **options)
    run_command(programs / "postgres", "--single", "-D", "data", "postgres", input=f"CREATE DATABASE {user}", **options)
    server = Daemon("stack-postgres")
    server.start(programs / "postgres", "-D", "data", "-F", "-h", "127.0.0.1", "-k", "", **options)
    cleanup.callback(server.stop, signal.SIGQUIT)
    server.wait_for(lambda: succeeds(programs, "postgres"), "PostgreSQL's health check")


def succeeds(programs, service):
    _, program, *arguments = SERVICES[service]["healthcheck"]["test"]
    found = shutil.which(program, path=programs)
    return run_command(found, *arguments, check=False).returncode == 0


def airflow_settings(keys, ssh_port, home):
    """The services' environment, with the names of services and volumes replaced by what stands for them here."""
    url = keys / "airflow/database_url"
    url.write_text(url.read_text().replace("@postgres/", "@127.0.0.1/"))
    text = json.dumps(SERVICES["scheduler"]["environment"])
    text = re.sub(r"\$\{\w+:-(\w+)}", r"\1", text).replace("/keys/", f"{keys}/airflow/")
    settings = json.loads(text.replace("//api-server:", "//127.0.0.1:"))
    settings["AIRFLOW_CONN_GPU_POOL"] = json.dumps({**json.loads(settings["AIRFLOW_CONN_GPU_POOL"]), "port": ssh_port})
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {**os.environ, **settings, "AIRFLOW_HOME": str(home), "HOME": str(home), "PATH": path}


def start_airflow(settings, cleanup):
    run_command("airflow", *SERVICES["migrate"]["command"], env=settings, timeout=240)
    daemons = {name: Daemon(f"stack-{name}") for name in ("api-server", "scheduler", "dag-processor", "triggerer")}
    for name, daemon in daemons.items():
        daemon.start("airflow", *SERVICES[name]["command"], env=settings, cwd=settings["HOME"])
        cleanup.callback(daemon.kill)
    daemons["api-server"].wait_for(lambda: succeeds(None, "api-server"), "the API server's health check")


@pytest.fixture
def api(hosts, postgres, tmp_path):
    """The administrator's client of the running stack."""
    hosts.console("gpu1", "install -d -o trainer /mnt/models")
    run_command(DOCKER / "copy-examples", tmp_path / "dags/examples")
    with ExitStack() as cleanup:
        keys, port = cleanup.enter_context(stack.running_hosts(hosts))
        start_postgres(keys, cleanup)
        start_airflow(airflow_settings(keys, port, tmp_path), cleanup)
        headers = {"Connection": "close"}  # The server closes idle connections under us.
        client = httpx.Client(base_url="http://127.0.0.1:8080", headers=headers, timeout=60, trust_env=False)
        password = json.loads((keys / "airflow/passwords.json").read_text())["admin"]
        login = client.post("/auth/token", json={"username": "admin", "password": password}).raise_for_status()
        client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        yield client


def test_the_examples_load_and_the_first_one_trains_on_both_hosts(api):
    def get(path):
        return api.get(f"/api/v2/{path}").raise_for_status().json()

    wait_until(
        lambda: sorted(dag["dag_id"] for dag in get("dags")["dags"]) == EXAMPLES,
        lambda: f"the examples: {get('importErrors')}",
        timeout=180,
        interval=2,
    )
    assert get("importErrors")["import_errors"] == []
    api.patch("/api/v2/dags/digits_retraining", json={"is_paused": False}).raise_for_status()

    def ended():
        runs = get("dags/digits_retraining/dagRuns")["dag_runs"]
        return [run for run in runs if run["state"] in ("success", "failed")]

    run = wait_until(ended, "the day's run to end", timeout=400, interval=2)[0]
    tasks = f"dags/digits_retraining/dagRuns/{run['dag_run_id']}/taskInstances"
    assert get(f"{tasks}/prepare")["state"] == "success"
    log = str(get(f"{tasks}/train/logs/1"))
    assert run["state"] == "success", log
    assert "[rank 1] epoch 20 on 2 ranks" in log
