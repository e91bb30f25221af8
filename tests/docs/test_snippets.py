"""Every snippet of the manual is run, imported or, where it needs a deployment, parsed."""

import json
import re
import shlex
import subprocess

import pytest
import yaml
from airflow.sdk import DAG

from airflow_zernel import ZernelTrainOperator, targets
from airflow_zernel.backends.hosts.arguments import LocalArguments, SSHArguments
from airflow_zernel.backends.kubernetes.training.building.arguments import resolve
from airflow_zernel.backends.slurm.arguments import SlurmArguments
from airflow_zernel.cli import parse
from airflow_zernel.core.arguments import TrainArguments
from tests.docs.pages import ROOT, snippets

SCRIPT, ITS_DAG = (next(each for each in snippets() if each.title == title) for title in ("train.py", "first_job.py"))


def each_in(*languages):
    chosen = [snippet for snippet in snippets() if snippet.language in languages and snippet != SCRIPT]
    return pytest.mark.parametrize("snippet", chosen, ids=lambda snippet: snippet.place)


def load(snippet, tmp_path):
    """As a DAG file. Returns its tasks."""
    file = tmp_path / "snippet.py"
    file.write_text(snippet.text)
    with DAG("manual") as outer, pytest.MonkeyPatch.context() as patch:
        dags, enter = [outer], DAG.__enter__
        patch.setattr(DAG, "__enter__", lambda dag: dags.append(dag) or enter(dag))
        exec(compile(snippet.text, file, "exec"), {"__name__": "snippet", "__file__": str(file)})
    return [task for dag in dags for task in dag.tasks]


def arguments_of(task):
    return {name: value for name in TrainArguments.model_fields if (value := getattr(task, name)) is not None}


def test_every_snippet_is_of_a_kind_that_is_checked():
    assert {snippet.language for snippet in snippets()} <= {"python", "sh", "json", "yaml", ""}  # "": output


@each_in("python")
def test_python_imports_and_its_training_tasks_have_valid_arguments(snippet, tmp_path):
    for task in load(snippet, tmp_path):
        if type(task) is ZernelTrainOperator:
            TrainArguments.from_arguments(arguments_of(task)).to_spec()
            if task.target["type"] == "kubernetes":
                resolve(task.target, {}, tmp_path)
            else:
                rules = {"ssh": SSHArguments, "slurm": SlurmArguments, "local": LocalArguments}
                rules[task.target["type"]].from_arguments(task.target)


@each_in("json", "yaml")
def test_data_parses(snippet):
    assert (json.loads if snippet.language == "json" else yaml.safe_load)(snippet.text)


@each_in("sh")
def test_shell_lines_parse_and_name_files_and_flags_that_exist(snippet):
    subprocess.run(["bash", "-n"], input=snippet.text, text=True, check=True)
    for line in re.split(r"(?<![,\\])\n", snippet.text):  # a line that ends in a comma is inside JSON
        words = shlex.split(line, comments=True)
        if words[:1] == ["airflow-zernel"]:
            parse(words[1:])
        ours = [word for word in words if re.match(r"(scripts|tests|docker|benchmarks|example_dags|\.ci)/", word)]
        assert [word for word in ours if not (ROOT / word).exists()] == []


def test_the_first_job_trains_and_resumes(runner, train_python, tmp_path):
    [train] = [task for task in load(ITS_DAG, tmp_path) if task.task_id == "train"]
    fault = "    if step == 70 and not options.resume:\n        raise ValueError\n"
    runner.write(train.script, SCRIPT.text.replace("    x = ", fault + "    x = "))
    here = {"checkpoint_dir": f"{tmp_path}/out", "target": targets.local(python=train_python, state_dir=tmp_path / "s")}
    task = runner.run(**arguments_of(train) | here | {"restart_on": ["user_error"]})
    returned = task.value
    assert re.findall(r"\] step (\d+) loss", task.log) == ["20", "40", "60", "80", "100"]
    assert returned["restarts"] == 1
    assert returned["checkpoint"] == f"{tmp_path}/out/model-100.pt"
    assert returned["metrics"]["loss"] < 0.001
