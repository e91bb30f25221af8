"""A manifest through a real scheduler and triggerer."""

import json
import runpy

import pytest

from tests.backends.kubernetes.manifests.place import GATED, document
from tests.support.workspace import CHECKOUT

pytestmark = pytest.mark.long

DAG = """
from airflow.sdk import DAG
from airflow_zernel import ZernelManifestOperator

with DAG(DAG_ID):
    train = ZernelManifestOperator.partial(task_id="train", conn_id={conn_id!r}, namespace={namespace!r})
    train.expand(manifest=["job.json"])
"""


def test_a_mapped_task_defers_and_airflow_stores_no_secret(airflow, place):
    secret = document("v1", "Secret", "token", stringData={"TOKEN": "correct-horse"})
    job = place.job(f"echo run {{{{ run_id }}}}; {GATED}", envFrom=[{"secretRef": {"name": "token"}}])
    source = DAG.format(conn_id=place.cluster.conn_id, namespace=place.name)
    run = airflow.write_dag(source, {"job.json": json.dumps([secret, job])}).trigger()

    task = run.task("train", 0).wait("deferred").wait_for_log(f"] run {run.run_id}")
    stored = [task.trigger_row()["kwargs"], task.rendered_fields()]
    place.open_gate()

    assert task.wait().xcom("state") == "succeeded"
    assert "kind: Secret" in stored[1]["manifest"]
    assert "correct-horse" not in json.dumps([stored, task.log(), task.xcoms()])
    assert not place.names("Secret")


def test_the_example_dag_gives_a_job_that_the_api_server_accepts(cluster):
    dag = runpy.run_path(str(CHECKOUT / "example_dags/jax_manifest.py"))["dag"]
    task = dag.get_task("train")
    task.render_template_fields({"params": dag.params.dump()})
    reading = task._read()
    assert cluster.validate(reading.manifest.job)["kind"] == "JAXJob"
    assert "jax.distributed" in cluster.validate(reading.companions[0])["data"]["train.py"]
