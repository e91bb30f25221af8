"""The scripts that the images run."""

import json
import runpy

import pytest
from cryptography.fernet import Fernet
from sqlalchemy.engine import make_url

from airflow_zernel import targets
from tests.docker import stack
from tests.docker.stack import DOCKER, SERVICES
from tests.support.commands import run_command


def test_keys_outlive_a_restart_and_no_two_stacks_share_one(keys, tmp_path):
    first = stack.contents(keys)
    assert stack.contents(stack.make_keys(keys)) == first
    assert not set(stack.contents(stack.make_keys(tmp_path / "other")).values()) & set(first.values())


def test_a_lost_host_key_is_made_again_and_trusted(keys):
    (keys / "hosts/gpu2").unlink()
    old = (keys / "hosts/gpu2.pub").read_text()
    stack.make_keys(keys)
    trusted = (keys / "airflow/known_hosts").read_text()
    assert (keys / "hosts/gpu2.pub").read_text() in trusted
    assert old not in trusted


def test_airflow_alone_can_read_its_keys_and_they_fit(keys):
    assert {(file.stat().st_uid, file.stat().st_mode & 0o777) for file in (keys / "airflow").iterdir()} == {
        (50000, 0o600)
    }
    made = stack.contents(keys)
    url = make_url(made["airflow/database_url"])
    assert (url.host, url.password) == ("postgres", made["postgres/password"])
    assert url.username == url.database == SERVICES["postgres"]["environment"]["POSTGRES_USER"]
    fernet = Fernet(made["airflow/fernet_key"])
    assert fernet.decrypt(fernet.encrypt(b"text")) == b"text"
    assert len(json.loads(made["airflow/passwords.json"])["admin"]) >= 20


def test_every_secret_in_the_compose_file_is_one_that_is_made_at_start(keys):
    settings = SERVICES["scheduler"]["environment"]
    secret = [name for name in settings if any(word in name for word in ("SECRET", "KEY", "PASSWORD", "ALCHEMY"))]
    assert len(secret) == 5
    for name in secret:
        assert (keys / "airflow" / settings[name].removeprefix("cat ").removeprefix("/keys/")).is_file()


def test_ports_are_published_on_loopback_only():
    (port,) = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert port.startswith("127.0.0.1:")


@pytest.mark.parametrize("script", ["make-keys", "copy-examples"])
def test_a_script_without_arguments_says_how_to_call_it(script):
    done = run_command(DOCKER / script, check=False)
    assert (done.returncode, done.stderr.split()[:2]) == (2, ["usage:", script])


def test_the_examples_are_set_for_two_hosts_without_gpus(tmp_path):
    run_command(DOCKER / "copy-examples", tmp_path)
    files = sorted(tmp_path.glob("*.py"))
    assert len(files) == 5
    for file in files:
        example = runpy.run_path(str(file))
        assert example["TARGET"] == targets.ssh("gpu_pool", hosts="gpu1,gpu2"), file.name
        assert example.get("GPUS_PER_NODE", 0) == 0, file.name
        assert example.get("MODELS", "/mnt/models/").startswith("/mnt/models/"), file.name


def test_a_host_without_a_key_says_so(hosts):
    script = (DOCKER / "start-host").read_text()
    done = hosts.console("gpu1", "KEYS=/nowhere bash", input=script, check=False)
    assert done.returncode == 1
    assert "/nowhere/gpu1 is missing" in done.stderr


def test_the_stacks_connection_trains_on_its_hosts(hosts, runner):
    with stack.running_hosts(hosts) as (keys, port):
        connection = SERVICES["scheduler"]["environment"]["AIRFLOW_CONN_GPU_POOL"]
        runner.add_connection("gpu_pool", port=port, **json.loads(connection.replace("/keys", f"{keys}/airflow")))
        task = runner.run(
            "import getpass, socket; print(getpass.getuser(), 'on', socket.gethostname())",
            nodes=2,
            launcher="direct",
            target=targets.ssh("gpu_pool", hosts="gpu1,gpu2", state_dir=f"~/stack-{port}"),
        )
    assert task.value["state"] == "succeeded"
    assert "[rank 0] trainer on gpu1" in task.log
    assert "[rank 1] trainer on gpu2" in task.log
