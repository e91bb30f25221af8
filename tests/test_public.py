"""What a DAG file, and the editor in which it is written, get from the package."""

import inspect
import re
import sys

import pytest

from tests.support import public
from tests.support.commands import run_command

DOCUMENTED = [name for name in public.callables() if re.search(r"^targets\.|(Operator|Sensor)$", name)]
# Prints each name of Airflow's that the package imports while a DAG file is parsed.
DAG_FILE = """
import builtins

def spy(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if (globals or {}).get("__name__", "").startswith("airflow_zernel") and name.split(".")[0] == "airflow":
        print(*(f"imports {name}.{each}" for each in fromlist or [""]), sep="\\n")
    return real(name, globals, locals, fromlist, level)

builtins.__import__ = spy
from airflow.sdk import DAG, task
from airflow_zernel import *
import airflow_zernel.ui.plugin

with DAG("parsed"):
    ZernelTrainOperator(task_id="a", script="train.py", target=targets.kubernetes())
    ZernelManifestOperator(task_id="b", manifest="job.yaml")
    ZernelJobSensor(task_id="c", job="a", target=targets.ssh())
    ZernelCancelOperator(task_id="d", job="a", target=targets.local())
    ZernelPodPhaseSensor(task_id="e", job="a")
    ZernelCleanupOperator(task_id="f", target=targets.local())

    @task.zernel_train(target=targets.local())
    def train(): ...

    train()
"""


def test_a_dag_file_touches_no_private_name_of_airflow():
    imported = re.findall(r"^imports (.*)", run_command(sys.executable, "-c", DAG_FILE).stdout, re.MULTILINE)
    assert "airflow.sdk.BaseOperator" in imported
    assert [name for name in imported if "._" in name or ".execution_time" in name] == []


@pytest.mark.parametrize("name", DOCUMENTED)
def test_every_parameter_has_a_type_and_a_description(name):
    function = public.callables()[name]
    parameters = [each for each in public.parameters(function) if each.name != "kwargs"]
    assert re.findall(r":param (\w+): \S", function.__doc__) == [each.name for each in parameters]
    assert [each.name for each in parameters if each.annotation in ("Any", inspect.Parameter.empty)] == []
