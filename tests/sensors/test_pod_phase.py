"""`ZernelPodPhaseSensor`."""

import subprocess
import sys

import pytest

from airflow_zernel import ZernelPodPhaseSensor
from airflow_zernel.backends.kubernetes.pod_phases import PodConditionArguments, judge
from airflow_zernel.bridge.versions import AirflowFailException
from tests.support.waiting import wait_until

CASES = [
    ("Running", "all", "Running Running", 2, "reached"),
    ("Running", "all", "Running", 2, "waiting"),
    ("Running", "all", "", 1, "waiting"),
    ("Running", "any", "Running Failed", 2, "reached"),
    ("Running", "all", "Running Failed", 2, "impossible"),
    ("Running", "any", "Pending Failed", 2, "waiting"),
    ("Running", "any", "Failed", 2, "waiting"),
    ("Running", "any", "Succeeded Failed", 2, "impossible"),
    ("Pending", "all", "Running", 1, "impossible"),
    ("succeeded, failed", "all", "Succeeded Failed", 2, "reached"),
    ("Succeeded", "all", "Succeeded Unknown", 2, "waiting"),
]


@pytest.mark.parametrize(("phases", "match", "pods", "expected", "state"), CASES)
def test_the_rule(phases, match, pods, expected, state):
    question = PodConditionArguments(job="job", phases=phases, match=match).as_condition()
    assert judge(question, {f"pod-{n}": phase for n, phase in enumerate(pods.split())}, expected).state == state


def poke(ns=None, **arguments):
    return ZernelPodPhaseSensor(task_id="wait", conn_id=ns.conn_id if ns else "unused", **arguments).poke({})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [({}, "exactly one of job and label_selector"), ({"job": "a", "phases": ["Done"]}, "phases.*'Succeeded'")],
)
def test_a_bad_argument_fails_at_once(arguments, words):
    with pytest.raises(AirflowFailException, match=words):
        poke(**arguments)


def test_a_dag_file_that_uses_it_loads_no_client_library():
    program = """if True:
        import sys, airflow.sdk.bases.sensor
        before = set(sys.modules)
        from airflow_zernel import ZernelPodPhaseSensor
        ZernelPodPhaseSensor(task_id="wait", job="a")
        print("loaded:", [name for name in set(sys.modules) - before if "kubernetes" in name or "aiohttp" in name])
    """
    assert "loaded: []" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout


def test_it_follows_a_job_from_before_its_start_to_after_its_clean_up(ns):
    assert not poke(ns, job="not-yet")
    task = ns.start_training()
    job = ns.job()["metadata"]["labels"]["airflow-zernel/job"]

    assert wait_until(lambda: poke(ns, job=job), "both pods").xcom_value == dict.fromkeys(ns.names("Pod"), "Running")
    assert not poke(ns, job=job, phases=["Succeeded"])

    task.mark("failed").wait()
    wait_until(lambda: poke(ns, job=job, phases=["Failed"]), "the job's end")
    with pytest.raises(AirflowFailException, match="will never be Succeeded"):
        poke(ns, job=job, phases=["Succeeded"])
    with pytest.raises(AirflowFailException, match="label_selector: "):
        poke(ns, label_selector="a in b")


@pytest.mark.long
def test_all_three_modes_in_a_real_airflow(airflow, cluster, namespace):
    run = airflow.write_dag(f"""
        from airflow.sdk import DAG
        from airflow_zernel import ZernelPodPhaseSensor

        common = dict(conn_id="{cluster.conn_id}", namespace="{namespace}", label_selector="app=x", poke_interval=15)
        with DAG(DAG_ID):
            ZernelPodPhaseSensor(task_id="poke", phases="Succeeded", **common)
            ZernelPodPhaseSensor(task_id="reschedule", phases="Succeeded", mode="reschedule", **common)
            ZernelPodPhaseSensor(task_id="defer", phases="Succeeded", deferrable=True, **common)
            ZernelPodPhaseSensor(task_id="hopeless", phases="Failed", deferrable=True, retries=3, **common)
    """).trigger()
    run.task("defer").wait_for_log("not there yet")
    run.task("reschedule").wait("up_for_reschedule")

    container = {"name": "main", "image": cluster.image, "command": ["python3", "-c", ""]}
    metadata, spec = {"name": "x", "labels": {"app": "x"}}, {"restartPolicy": "Never", "containers": [container]}
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}, namespace)

    for name in ("poke", "reschedule", "defer"):
        assert run.task(name).wait("success").xcom() == {"x": "Succeeded"}
    assert run.task("hopeless").wait("failed").try_number == 1
    run.task("hopeless").wait_for_log("Pod x is Succeeded, so it will never be Failed")
