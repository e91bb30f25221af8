"""What the first release stored opens whole. The samples in `v1` are its own output, and are never edited."""

import asyncio
import json
import pydoc
import shutil
from pathlib import Path

import pytest

from airflow_zernel import ZernelTrainOperator, targets
from airflow_zernel.agent.checkpoints import declarations
from airflow_zernel.agent.checkpoints.declared import DeclaredCheckpoints
from airflow_zernel.backends.kubernetes import pod_phases
from airflow_zernel.backends.kubernetes.common import names
from airflow_zernel.bridge.connections.clusters import Cluster
from airflow_zernel.bridge.registry import stored_backend_for
from airflow_zernel.core.record import Record
from airflow_zernel.triggers import wait_conditions
from airflow_zernel.ui.view import View
from tests.support.inprocess import Try

V1 = Path(__file__).with_name("v1")
TRIGGERS, CONFIG_MAPS, XCOMS = (
    json.loads((V1 / f"{name}.json").read_text()) for name in ("triggers", "configmaps", "xcoms")
)


def like(value, sample):
    """The value, less the fields that were added after the sample was taken."""
    if isinstance(value, dict) and isinstance(sample, dict):
        return {key: like(value[key], sample[key]) for key in sample if key in value}
    if isinstance(value, list) and isinstance(sample, list) and len(value) == len(sample):
        return list(map(like, value, sample))
    return value


@pytest.fixture
def state_dir(tmp_path, monkeypatch):
    """Of a job of two nodes that succeeded while nobody was watching."""
    monkeypatch.setenv("AIRFLOW__ZERNEL__DEPLOYMENT_ID", "production")
    return Path(shutil.copytree(V1 / "state_dir", tmp_path / "state"))


def test_a_retry_adopts_the_job_and_continues_its_log(runner, state_dir):
    arguments = {"task_id": "train", "command": "false", "target": targets.local(state_dir=state_dir)}
    retry = Try(runner, ZernelTrainOperator, arguments, "scheduled__2026-12-01", try_number=2, max_tries=1)
    assert like(retry.value, XCOMS["return_value"]) == XCOMS["return_value"]
    assert [line for line in retry.log.splitlines() if "[rank" in line] == ["[rank 0] trained", "[rank 1] trained"]


def test_a_trigger_follows_the_job_to_its_end(runner, state_dir):
    stored = TRIGGERS[0]["kwargs"]
    target = {**stored["target"], "state_dir": str(state_dir)}
    trigger = pydoc.locate(TRIGGERS[0]["classpath"])(**{**stored, "target": target})

    async def follow():
        events = [event.payload async for event in trigger.run()]
        await trigger.cleanup()
        return events

    assert asyncio.run(follow()) == [{}]
    [copy] = state_dir.glob("records/*.json")
    assert Record.model_validate_json(json.loads(copy.read_text())["record"]).state == "succeeded"


@pytest.mark.parametrize("row", TRIGGERS, ids=lambda row: row["classpath"].rpartition(".")[2])
def test_trigger_arguments_open(runner, row):
    runner.add_connection("gpu_pool", "ssh")
    runner.add_connection("gpu_cluster", "kubernetes", {"in_cluster": True})
    stored = row["kwargs"]
    classpath, keywords = pydoc.locate(row["classpath"])(**stored).serialize()
    assert (classpath, like(keywords, stored)) == (row["classpath"], stored)
    if target := stored.get("target"):
        assert like(stored_backend_for(target).target, target) == target
    if question := stored.get("question"):
        opened = (wait_conditions.WaitCondition if target else pod_phases.PodCondition)(**question)
        assert like(opened.model_dump(), question) == question


@pytest.mark.parametrize("sample", CONFIG_MAPS, ids=["agents", "manifest"])
def test_a_record_on_a_cluster_is_found_and_opens(runner, cluster, namespace, sample):
    cluster.create({**sample, "metadata": {**sample["metadata"], "resourceVersion": None}}, namespace)
    [record] = Cluster(cluster.conn_id).run(namespace, lambda backend: backend.records.list("production"))
    stored = json.loads(sample["data"]["record.json"])
    assert like(record.model_dump(mode="json"), stored) == stored
    assert record.slot == sample["metadata"]["name"]


def test_a_jobs_objects_are_looked_for_under_the_labels_that_they_have():
    record = Record.model_validate_json(CONFIG_MAPS[0]["data"]["record.json"])
    stored = json.loads((V1 / "pod_metadata.json").read_text())
    assert like(names.generation_metadata(record), stored) == stored


def test_the_training_tabs_view_opens():
    [stored] = [value for key, value in XCOMS.items() if key.startswith("_zernel_view_")]
    assert like(View.model_validate(stored).as_json(), stored) == stored


def test_a_diagnosis_has_its_keys(runner, site):
    pushed = runner.run("raise KeyError('label')", launcher="direct", **site.arguments()).xcoms["diagnosis"]
    stored = XCOMS["diagnosis"]
    assert {key: type(pushed[key]) for key in stored} == {key: type(value) for key, value in stored.items()}
    assert pushed["cause"] == stored["cause"]


def test_a_declared_checkpoint_is_still_known(tmp_path, monkeypatch):
    read = []
    monkeypatch.setattr(declarations, "is_unchanged", read.append)
    (tmp_path / ".zernel").mkdir()
    shutil.copy(V1 / "declared-0.json", tmp_path / ".zernel")
    [stored] = json.loads((V1 / "declared-0.json").read_text())
    [(checkpoint, job)] = DeclaredCheckpoints(tmp_path / ".zernel", "a-later-job", 0).all()
    assert read == [stored]
    assert (str(checkpoint.path), checkpoint.written, job) == (stored["path"], stored["written"], None)
