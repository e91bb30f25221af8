"""Links, asset events and metrics."""

import subprocess
import sys

import pytest

from airflow_zernel.bridge import versions
from tests.support.waiting import wait_until


def test_the_addresses_that_a_job_announces_become_links(runner, site):
    task = runner.run(
        """
        print("🏃 View run bright-owl at: http://mlflow.example/#/experiments/1/runs/abc")
        print("wandb: 🚀 View run at https://wandb.example/team/project/runs/xyz")
        print("TensorBoard 2.17.0 at http://gpu1:6006/ (Press CTRL+C to quit)")
        """,
        launcher="direct",
        **site.arguments(),
    )

    assert task.value["state"] == "succeeded"
    assert {link.name: link.get_link(task.operator, ti_key=task) for link in task.operator.operator_extra_links} == {
        "Dashboard": "",
        "MLflow": "http://mlflow.example/#/experiments/1/runs/abc",
        "Weights & Biases": "https://wandb.example/team/project/runs/xyz",
        "TensorBoard": "http://gpu1:6006/",
    }


@pytest.mark.long
def test_a_downstream_dag_starts_with_the_checkpoint_and_the_metrics(airflow, site):
    script = "from airflow_zernel import training; training.report(loss=0.25); training.checkpoint('s3://models/1')"
    dag = airflow.write_dag(
        f"""
        from airflow.sdk import DAG, Asset, task
        from airflow_zernel import ZernelTrainOperator

        model = Asset(DAG_ID + "_model")
        with DAG(DAG_ID + "_deploy", schedule=model):

            @task
            def deploy(triggering_asset_events):
                return triggering_asset_events[model][-1].extra

            deploy()

        with DAG(DAG_ID):
            ZernelTrainOperator(
                task_id="train", script="t.py", launcher="direct", outlets=[model], target={site.target()!r}
            )
        """,
        {"t.py": script},
    )
    job = dag.trigger().wait().task("train").xcom("job")

    path = f"/dags/{dag.dag_id}_deploy/dagRuns"
    [run] = wait_until(lambda: airflow.api("GET", path, state="success")["dag_runs"], "the downstream run", 180, 1)
    entry = f"{path}/{run['dag_run_id']}/taskInstances/deploy/xcomEntries/return_value"
    expected = {"job": job, "checkpoint": "s3://models/1", "metrics": {"loss": 0.25}}
    assert airflow.api("GET", entry, stringify=False)["value"] == expected


def test_a_job_that_has_ended_is_counted_in_airflows_metrics(runner, site, monkeypatch):
    sent = {}
    for kind in ("timing", "incr", "gauge"):
        monkeypatch.setattr(versions.stats(), kind, lambda name, value, tags: sent.update({name: (value, tags)}))

    returned = runner.run(task_id="nightly.größe", command="true", **site.arguments()).value

    tags = {"dag_id": "in_process", "task_id": "nightly.größe", "target": "local", "state": "succeeded"}
    for suffix in ("", ".in_process.nightly__gr__e"):
        assert sent[f"zernel.queue_time{suffix}"][0].total_seconds() == returned["seconds"]["queued"]
        assert sent[f"zernel.restarts{suffix}"] == sent[f"zernel.gpu_hours{suffix}"] == (0, tags)


def test_a_metric_that_cannot_be_sent_does_not_fail_the_task(runner, site, monkeypatch):
    def refuse(name, value, tags):
        raise ValueError(f"Invalid stat name: {name}")

    monkeypatch.setattr(versions.stats(), "timing", refuse)

    task = runner.run(command="true", **site.arguments())

    assert task.value["state"] == "succeeded"
    assert "metrics were not sent" in task.log


def test_a_dag_file_and_the_plugin_load_no_client_library_and_no_web_framework():
    program = """
import sys, airflow.sdk, airflow.plugins_manager
before = set(sys.modules)
from airflow_zernel import ZernelCancelOperator, ZernelJobSensor
import airflow_zernel.decorators.train, airflow_zernel.ui.plugin
print("loaded", *sorted(set(sys.modules) - before))
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    loaded = output.rpartition("loaded")[2].split()

    assert "airflow_zernel.sensors.job" in loaded
    heavy = ("kubernetes", "asyncssh", "fastapi", "airflow_zernel.core.")
    assert [name for name in loaded if name.startswith(heavy)] == ["airflow_zernel.core.defaults"]
