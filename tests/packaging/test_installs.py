"""Each form of the package, installed alone into a new environment, trains through Airflow outside the checkout."""

import json
import os
import shutil
import sys

import pytest

from tests.support.commands import run_command
from tests.support.workspace import CHECKOUT

pytestmark = [
    pytest.mark.optin,
    pytest.mark.skipif("ZERNEL_TEST_INSTALLS" not in os.environ, reason="needs a package index: scripts/test installs"),
]

DAG = """
import json, pathlib
from airflow.sdk import DAG, task
from airflow_zernel import ZernelTrainOperator, targets

with DAG("installed"):
    train = ZernelTrainOperator(task_id="train", script="fit.py", nodes=2, launcher="direct", target=targets.local())

    @task
    def keep(value):
        pathlib.Path.home().joinpath("value.json").write_text(json.dumps(value))

    keep(train.output)
"""
FIT = """
from airflow_zernel import training

slope = 0.0
for step in range(1, 41):
    slope -= 0.05 * sum((slope * x - 3 * x) * x for x in (1, 2, 3))
    training.report(step=step, loss=(slope - 3) ** 2)
training.result(slope=slope)
"""
UV = [shutil.which("uv") or CHECKOUT / ".venv/bin/uv", "--system-certs"]


def install(requirement, folder):
    pins = os.environ.get("ZERNEL_CONSTRAINTS")
    limits = ["--constraints", pins, "--build-constraints", pins] if pins else []
    run_command(*UV, "venv", "--python", os.environ.get("PYTHON", sys.executable), folder)
    run_command(*UV, "pip", "install", "--python", folder, *limits, requirement, cwd=CHECKOUT, timeout=480)


def files(package):
    found = (file for file in package.rglob("*") if file.is_file() and "__pycache__" not in file.parts)
    return {file.relative_to(package): file.read_bytes() for file in found}


@pytest.mark.parametrize("form", [pytest.param("wheel", marks=pytest.mark.smoke), "sdist", "git"])
def test_it_installs_whole_and_trains(form, built, project, tmp_path):
    venv, dags = tmp_path / "venv", tmp_path / "airflow/dags"
    install({"wheel": built.wheel, "sdist": built.sdist, "git": f"git+{project.as_uri()}"}[form], venv)
    (package,) = venv.glob("lib/*/site-packages/airflow_zernel")
    assert files(package) == files(project / "airflow_zernel")

    dags.mkdir(parents=True)
    (dags / "installed.py").write_text(DAG)
    (dags / "fit.py").write_text(FIT)
    settings = {"HOME": str(tmp_path), "PATH": f"{venv}/bin:{os.defpath}", "AIRFLOW__CORE__LOAD_EXAMPLES": "False"}
    options = {"cwd": tmp_path, "env": settings, "timeout": 240}
    assert f"-{run_command('airflow-zernel', '--version', **options).stdout.strip()}-" in built.wheel.name
    run_command("airflow", "db", "migrate", **options)
    run_command("airflow", "dags", "test", "installed", **options)

    value = json.loads((tmp_path / "value.json").read_text())
    assert (value["state"], value["nodes"], value["result"]) == ("succeeded", 2, {"slope": pytest.approx(3)})
    assert value["metrics"]["loss"] < 1e-9


@pytest.mark.parametrize("extra", ["", "[example]", "[test]"])
def test_an_install_with_no_pins_gets_the_newest_airflow(extra):
    def airflow_for(requirement):
        pins = run_command(*UV, "pip", "compile", "-", input=requirement, cwd=CHECKOUT, timeout=240).stdout.split()
        return next(pin for pin in pins if pin.startswith("apache-airflow=="))

    assert airflow_for(f".{extra}") == airflow_for("apache-airflow<3.4")
