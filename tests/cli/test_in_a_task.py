"""The command in the environment that a task passes on. `tests/lifecycle/test_managed.py` has it in a real task."""

import os

import pytest

from airflow_zernel.cli import COMMANDS, IN_A_TASK
from tests.support.airflow.stack import PROGRAMS
from tests.support.commands import run_command
from tests.support.tiers import long

INHERITED = {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": "airflow-db-not-allowed:///", "_AIRFLOW_PROCESS_CONTEXT": "server"}
OWN = {"AIRFLOW_CTX_TASK_ID": "a BashOperator with env="}  # which leaves the command an empty SQLite file
pytestmark = pytest.mark.slow


@pytest.fixture
def command(tmp_path):
    (tmp_path / "dags").mkdir()
    (tmp_path / "dags/dag.py").write_text("""
from airflow.sdk import DAG
from airflow_zernel import ZernelTrainOperator, targets

with DAG("planned"):
    ZernelTrainOperator(task_id="here", command="true", target=targets.local())
    ZernelTrainOperator(task_id="there", command="true", target=targets.ssh("in_the_database"))
""")
    base = {"HOME": tmp_path, "AIRFLOW_HOME": tmp_path, "PATH": os.defpath, "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    return lambda words, env: run_command(PROGRAMS / "airflow-zernel", *words.split(), env=base | env, check=False)


def test_every_command_has_its_advice():
    assert IN_A_TASK.keys() == COMMANDS.keys()


@pytest.mark.parametrize("env", [INHERITED, long(OWN)], ids=["inherited", "own"])
@pytest.mark.parametrize(
    "words",
    ["gc --yes", *map(long, ["cancel a --force", "list", "logs a", "plan planned there", "doctor in_the_database"])],
)
def test_a_command_that_needs_the_database_says_what_to_use_instead(command, words, env):
    done = command(words, env)
    assert done.returncode == 1
    assert done.stderr.rstrip().endswith(IN_A_TASK[words.split()[0]])
    assert "sqlalchemy" not in (done.stdout + done.stderr).lower()


@pytest.mark.long
def test_a_command_that_needs_no_database_works(command):
    done = command("plan planned here", INHERITED)
    assert (done.returncode, "sh -c true" in done.stdout) == (0, True)
