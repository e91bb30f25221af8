"""Each recipe of docs/recipes.md trains, as the page has it. Only its places, sizes and models are the test's."""

import json
import random
import re
import secrets
from pathlib import Path
from unittest import mock

import pytest

from tests.agent.checkpoints.samples import PROGRAMS, frameworks
from tests.docs.pages import snippets
from tests.support.commands import run_command
from tests.support.sites import SLURM, SSH, on
from tests.support.tiers import long

FOLDERS = Path(__file__).with_name("recipes")
RECIPES = {each.title: each for each in snippets() if each.place.startswith("docs/recipes.md")}
FRAMEWORKS, LLAMA_FACTORY = (PROGRAMS / name / "bin/python" for name in ("frameworks", "llamafactory"))
IN_A_FRAMEWORK = pytest.mark.parametrize("site", [pytest.param("ssh", marks=[*SSH.marks, *frameworks])], indirect=True)
NO_GPUS = {"gpus_per_node=8": "gpus_per_node=0"}


def replace(text, changes):
    for theirs, ours in changes.items():
        assert theirs in text
        text = text.replace(theirs, ours)
    return text


def table(noise=0.0):
    """Points with the label `x + y > 0`. `noise` is the share of them that are labelled `x > y` instead."""
    chance = random.Random(0)
    points = [(chance.gauss(0, 1), chance.gauss(0, 1), chance.random() < noise) for _ in range(200)]
    return "".join(f"{int(x > y if wrong else x + y > 0)},{x},{y}\n" for x, y, wrong in points)


def put_clicks(lake, noise=0.0):
    lake.put({"datasets/clicks/train.csv": table(noise), "datasets/clicks/held_out.csv": table()})


def epochs(log):
    return [int(each) for each in re.findall(r"\[rank 0\] epoch (\d+) on", log)]


@pytest.fixture
def adapt(site, shared, lake):
    """Returns a recipe's text for this site. `fault_at` is explained in recipes/fault/sitecustomize.py."""
    (shared.here / "sitecustomize.py").write_text((FOLDERS / "fault/sitecustomize.py").read_text())

    def adapt(title, changes, fault_at=None, conn_id=lake.conn_id, **options):
        env = {"HF_HUB_OFFLINE": "1", "HF_HOME": f"{shared.there}/cache"}
        if fault_at:
            env |= {"PYTHONPATH": str(shared.there), "FAULT_AT": fault_at}
        text = RECIPES[title].text
        places = {
            "s3://lake@": lake.url("").replace("lake@", f"{conn_id}@"),
            "/mnt/shared": str(shared.there),
            re.search(r"target=.*", text)[0]: f"env={env!r}, target={site.target(**options)!r},",
        }
        return replace(text, places | changes)

    return adapt


@pytest.fixture
def train(runner, adapt):
    """Runs a recipe that has one task, and which must heal once. `files` changes or adds to its `code`."""

    def train(title, changes, fault_at, files=None, **options):
        arguments = {}
        with mock.patch("airflow_zernel.ZernelTrainOperator", arguments.update):
            exec(adapt(title, changes, fault_at, **options), {})
        for name, text in (code(arguments["code"]) | (files or {})).items():
            runner.write(name, text)
        done = runner.start(**arguments).wait(500)
        assert done.value["restarts"] == 1
        return done

    return train


@pytest.fixture
def deploy(airflow, adapt, lake):
    """Puts a recipe that is a whole DAG on the real Airflow."""
    conn_id = airflow.add_connection(f"lake_{secrets.token_hex(3)}", **lake.connection(direct=True))

    def deploy(title, changes, fault_at=None):
        # A task that defers takes 10 s longer.
        changes = {"gpus_per_node=1": "deferrable=False", **changes}
        return airflow.write_dag(adapt(title, changes, fault_at, conn_id), code("ranker"))

    return deploy


def code(folder):
    return {f"{folder}/{file.name}": file.read_text() for file in (FOLDERS / folder).glob("*.*")}


def with_a_tiny_model(config, python, shared):
    run_command(python, FOLDERS / "tiny_model.py", shared.here / "tiny", timeout=300)
    run_command("chmod", "-R", "a+rX", shared.here / "tiny")
    return {config: replace((FOLDERS / config).read_text(), {"Qwen/Qwen3-0.6B": f"{shared.there}/tiny"})}


def assert_adapter_resumed_and_stored(task, lake, shared, name):
    """The fault came in the middle of the save of step 8."""
    folder = f"{name}/{task.run_id}"
    assert f"Resuming from {shared.there}/{folder}/checkpoint-4." in task.log
    reported = re.findall(r"\[rank 0\] .*\{'loss':.*'epoch': '?([\d.]+)", task.log)
    assert [round(float(epoch) * 12) for epoch in reported] == [*range(1, 9), *range(5, 13)]
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        assert lake.get(f"models/{folder}/{file}") == (shared.here / folder / "checkpoint-12" / file).read_bytes()
    assert len([each for each in lake.names(f"models/{folder}/") if not each.endswith("_SUCCESS")]) == 2


# With 24 rows and two ranks, the 12 steps are one epoch.
SUMS = [(f"What is {n} + {n}?", f" It is {n + n}.") for n in range(24)]
HALF_SAVED = "checkpoint-8/trainer_state.json"


@IN_A_FRAMEWORK
def test_trl_resumes_and_stores_only_its_adapter(train, lake, shared):
    lake.put({"datasets/chats/train.jsonl": "\n".join(json.dumps({"prompt": q, "completion": a}) for q, a in SUMS)})
    files = with_a_tiny_model("chat/sft.yaml", FRAMEWORKS, shared)

    task = train("trl_sft.py", NO_GPUS, HALF_SAVED, files, python=str(FRAMEWORKS))

    assert_adapter_resumed_and_stored(task, lake, shared, "chat")


@IN_A_FRAMEWORK
def test_lightning_resumes_from_a_name_that_hydra_must_have_in_quotes(train, lake):
    sizes = {"= 2, 8": "= 2, 1", "gpus_per_node=GPUS": "procs_per_node=GPUS"}

    task = train("lightning_hydra.py", sizes, "starting epoch 2", python=str(FRAMEWORKS))

    assert re.search(r"Resuming from \S+/epoch=1-step=8.ckpt\.", task.log)
    assert re.findall(r"\[rank 0\] .*starting epoch (\d)", task.log) == ["0", "1", "2", "3"]
    assert task.value["checkpoint"].endswith("/epoch=3-step=16.ckpt")
    assert lake.names(f"models/tagger/{task.run_id}/") == ["_SUCCESS", "model.pt"]


@IN_A_FRAMEWORK
def test_llama_factory_resumes_and_stores_only_its_adapter(train, lake, shared):
    rows = [{"instruction": question, "input": "", "output": answer} for question, answer in SUMS]
    data = {"sums.json": rows, "dataset_info.json": {"sums": {"file_name": "sums.json"}}}
    lake.put({f"datasets/instructions/{name}": json.dumps(content) for name, content in data.items()})
    files = with_a_tiny_model("assistant/lora_sft.yaml", LLAMA_FACTORY, shared)
    # Its Accelerate calls the device of several CPU ranks "cpu:0", onto which torch.load cannot put the optimizer.
    on_cpus = NO_GPUS | {"env={": "env={'ACCELERATE_TORCH_DEVICE': 'cpu', "}

    task = train("llama_factory.py", on_cpus, HALF_SAVED, files, python=str(LLAMA_FACTORY))

    assert_adapter_resumed_and_stored(task, lake, shared, "assistant")


@IN_A_FRAMEWORK
def test_xgboost_resumes_and_ends_with_the_trees_that_were_asked_for(train, lake):
    lake.put({"datasets/churn/train.csv": table()})

    task = train("boosting.py", {"2000": "50"}, r"^\[35\]", python=str(FRAMEWORKS))

    # On a slow machine, the newest file can stay unchanged for long enough to count.
    assert re.findall(r"starting with (\d+) trees", task.log) in (["0", "21"], ["0", "31"])
    model = json.loads(lake.get(f"models/churn/{task.run_id}/model.json"))
    assert len(model["learner"]["gradient_booster"]["model"]["trees"]) == 50


@on(SSH)
def test_each_trial_of_the_sweep_resumes_from_its_own_checkpoint_and_the_best_is_picked(deploy, lake, shared):
    put_clicks(lake)

    run = deploy("sweep.py", {'DAG("sweep"': "DAG(DAG_ID"}, fault_at="^epoch 25 ").trigger().wait(timeout=300)

    for index, rate in enumerate(("0.001", "0.1", "0.01")):
        trial, folder = run.task("trial", index), f"sweep/{run.run_id}/{index}"
        assert epochs(trial.log()) == [*range(1, 25), *range(21, 41)]
        # A resumed script takes its rate from the checkpoint.
        assert set(re.findall(r"at rate ([\d.]+)", trial.log())) == {rate}
        assert trial.xcom("checkpoint") == f"{shared.there}/{folder}/epoch-40.pt"
        assert lake.names(f"models/{folder}/") == ["_SUCCESS", "model.pt"]
    assert run.task("best").xcom() == run.task("trial", 1).xcom("outputs")["export"]


@on(SSH)
def test_only_the_first_model_and_a_better_one_are_promoted(airflow, deploy, lake):
    name = f"best_{secrets.token_hex(4)}"
    dag = deploy("promotion.py", {'"retrain", schedule="@daily"': "DAG_ID", "best_ranker": name})

    def retrain(noise):
        put_clicks(lake, noise)
        run = dag.trigger().wait()
        return run, {"url": run.task("train").xcom("outputs")["export"], **run.task("train").xcom("metrics")}

    def best():
        return json.loads(airflow.api("GET", f"/variables/{name}")["value"])

    first, first_model = retrain(noise=0.3)
    assert best() == first_model

    worse, worse_model = retrain(noise=0.6)
    assert (worse.task("promote").state, best()) == ("skipped", first_model)

    better, better_model = retrain(noise=0)
    assert best() == better_model
    assert worse_model["accuracy"] < first_model["accuracy"] < better_model["accuracy"]
    events = airflow.api("GET", "/assets/events", source_dag_id=dag.dag_id)["asset_events"]
    assert sorted(event["source_run_id"] for event in events) == sorted([first.run_id, better.run_id])


@pytest.mark.long
@on(SSH)
def test_clearing_a_promoted_run_does_not_overwrite_its_model(airflow, deploy, lake):
    name = f"best_{secrets.token_hex(4)}"
    put_clicks(lake)
    run = deploy("promotion.py", {'"retrain", schedule="@daily"': "DAG_ID", "best_ranker": name}).trigger().wait()
    folder = f"models/ranker/{run.run_id}"
    promoted = lake.get(f"{folder}/1/model.pt")

    put_clicks(lake, noise=0.6)
    run.clear()
    run.task("promote").wait("skipped")

    assert json.loads(airflow.api("GET", f"/variables/{name}")["value"])["url"].endswith(f"{folder}/1")
    assert lake.get(f"{folder}/1/model.pt") == promoted != lake.get(f"{folder}/2/model.pt")


@on(SLURM, long("ssh"))
def test_the_batch_script_resumes(train, lake):
    put_clicks(lake)
    sizes = {"--ntasks-per-node=8": "--ntasks-per-node=1", "#SBATCH --gpus-per-node=8\n": "", "04:00:00": "00:10:00"}

    task = train("batch.py", {}, "^epoch 25 ", {"ranker/train.sbatch": replace(RECIPES["train.sbatch"].text, sizes)})

    assert epochs(task.log) == [*range(1, 25), *range(21, 41)]
    assert "[rank 1] epoch 40 on 2 ranks" in task.log
    assert lake.names(f"models/ranker/{task.run_id}/") == ["_SUCCESS", "model.pt"]
