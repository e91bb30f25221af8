"""The real operator on real pods, with the kinds whose controllers every cluster has."""

import asyncio
import json
import re
from datetime import timedelta

import pytest

from airflow_zernel import ZernelKubernetesHook
from airflow_zernel.backends.kubernetes.api.resources import condition
from airflow_zernel.core.errors import Refused
from airflow_zernel.exceptions import ScriptFailed
from airflow_zernel.triggers.job import ZernelJobTrigger
from tests.backends.kubernetes.manifests.place import FOREVER, GATED, document
from tests.support.waiting import holds_for, wait_until

INDEXED = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}


def printed(task):
    return re.findall(r"(?m)^\[([\w/-]+)\] (.*)$", task.log)


@pytest.mark.long
def test_a_job_runs_as_written_and_every_container_is_logged(place):
    job = place.job("echo from $JOB_COMPLETION_INDEX {{ ds }}; printf 'a\\rb\\r\\n\\377\\n'", INDEXED)
    job["spec"]["template"]["spec"]["initContainers"] = place.template("echo fetched", "fetch")["spec"]["containers"]
    task = place.run(job)
    assert (task.value["state"], task.value["nodes"]) == ("succeeded", 2)
    lines = [(re.sub(r"-\w{5}", "", tag), line) for tag, line in printed(task)]
    for index in "01":
        assert [line for tag, line in lines if tag == index] == [f"from {index} 2030-01-02", "b", "\\xff"]
        assert (f"{index}/fetch", "fetched") in lines
    place.wait_until_gone("Job", "Pod")


@pytest.mark.long
def test_a_failure_is_blamed_on_its_pod_and_its_peer_is_stopped(place):
    fail = "sleep 2; echo 'ModuleNotFoundError: No module named x'; exit 3"
    task = place.run(place.job(f"[ $JOB_COMPLETION_INDEX = 0 ] || {{ {fail}; }}; {FOREVER}", INDEXED))
    assert isinstance(task.error, ScriptFailed)
    assert (task.diagnosis["cause"], task.diagnosis["rank"]) == ("import_error", None)
    assert re.search(r"mine-\w+-1-1-\w+", task.diagnosis["message"])
    assert "No module named x" in task.diagnosis["message"]
    assert task.diagnosis["host"]
    assert not place.live_pods()


@pytest.mark.long
def test_a_container_that_its_controller_restarts_is_no_failure_and_logs_each_line_once(place):
    pod = place.pod(
        "[ -e /s/ran ] && echo second && exit; : >/s/ran; echo first; exit 1",
        restart="OnFailure",
        volumeMounts=[{"name": "s", "mountPath": "/s"}],
    )
    pod["spec"]["volumes"] = [{"name": "s", "emptyDir": {}}]
    task = place.run(pod)
    assert task.value["state"] == "succeeded"
    assert [line for tag, line in printed(task) if tag == "pod"] == ["first", "second"]


@pytest.mark.long
def test_a_run_whose_log_the_kubelet_has_dropped_is_named(place):
    script = f"echo >>/s/runs; n=$(wc -l </s/runs); echo run $n; [ $n = 3 ] || exit 1; {GATED}"
    pod = place.pod(script, restart="OnFailure", volumeMounts=[{"name": "s", "mountPath": "/s"}])
    pod["spec"]["volumes"] = [{"name": "s", "emptyDir": {}}]
    unwatched = place.run(pod, deferrable=None, retries=1)

    def is_in_its_third_run():
        statuses = place.the("Pod")["status"].get("containerStatuses", ())
        return any(each["restartCount"] == 2 and "running" in each["state"] for each in statuses)

    wait_until(is_in_its_third_run, "two restarts", timeout=180)
    task = unwatched.retry(deferrable=False).wait_for_log("] waiting")
    place.open_gate()
    assert task.value["state"] == "succeeded"
    lost, *lines = [line for tag, line in printed(task) if tag == "pod"]
    assert "this container's run 1 may be missing" in lost
    assert lines == ["run 2", "run 3", "waiting"]


@pytest.mark.long
def test_a_pod_that_went_while_nobody_was_watching_is_counted(place):
    first = place.start(place.job(GATED, {"backoffLimit": 1}), retries=1).wait_for_log("] waiting").drain().wait()
    (old,) = place.live_pods()
    place.cluster.evict(old, place.name)
    wait_until(lambda: old not in place.names("Pod"), "the pod to go")
    second = first.retry().wait_for_log("] waiting")
    place.open_gate()
    assert second.value["state"] == "succeeded"
    assert "1 of its pods had gone" in second.log


@pytest.mark.long
def test_a_pod_that_its_job_retries_is_no_failure(place):
    task = place.start(place.job(GATED, {"backoffLimit": 1})).wait_for_log("] waiting")
    place.cluster.evict(place.live_pods()[0], place.name)
    task.wait_for_log("] waiting", 2)
    place.open_gate()
    assert task.value["restarts"] == 0


@pytest.mark.long
def test_an_evicted_pod_that_exits_0_is_no_success_and_is_not_run_again(place):
    task = place.start(place.pod(FOREVER.replace("143", "0"))).wait_for_log("] waiting")
    place.cluster.evict(place.live_pods()[0], place.name)
    assert task.diagnosis["cause"] == "preempted"
    assert task.log.count("] waiting") == 1


@pytest.mark.long
def test_a_pod_past_its_memory_limit(place):
    task = place.run(place.pod("python3 -c 'bytearray(b\"x\" * 2**29)'", resources={"limits": {"memory": "40Mi"}}))
    assert task.diagnosis["cause"] == "host_out_of_memory"


@pytest.mark.long
def test_a_retry_adopts_the_job_and_its_log_goes_on_where_it_was(place):
    first = place.start(place.job(f"seq 300; {GATED}; seq 301 600; exit 1"), retries=1).wait_for_log("] waiting")
    uid = place.the("Job")["metadata"]["uid"]
    second = first.drain().wait().retry().wait_for_log("Adopted")
    assert place.the("Job")["metadata"]["uid"] == uid
    place.open_gate()
    assert second.diagnosis["message"].endswith("\n600")
    assert [int(line) for task in (first, second) for _, line in printed(task) if line.isdigit()] == [*range(1, 601)]


@pytest.mark.long
def test_a_trigger_follows_the_job_with_nothing_but_its_own_arguments(place):
    async def fire(trigger):
        try:
            return [event.payload async for event in trigger.run()]
        finally:
            await trigger.cleanup()

    secret = document("v1", "Secret", "token", stringData={"TOKEN": "correct-horse"})
    first = place.run([secret, place.job("true")], deferrable=None, retries=1)
    _, arguments = first.error.trigger.serialize()
    assert "correct-horse" not in json.dumps([arguments, first.error.kwargs])
    assert asyncio.run(fire(ZernelJobTrigger(**arguments))) == [{}]
    assert first.retry().value["state"] == "succeeded"
    assert not place.names("Secret")


@pytest.mark.long
def test_a_clear_stops_the_job_before_it_starts_another(place):
    first = place.start(place.job(FOREVER), retries=1).wait_for_log("] waiting")
    old = place.live_pods()
    second = first.drain().wait().clear(manifest=place.job(GATED)).wait_for_log("Starting ")
    assert not set(old) & set(place.live_pods())
    second.wait_for_log("] waiting").mark("failed").wait()
    assert not place.live_pods()
    place.wait_until_gone("Job", "Pod")


@pytest.mark.long
def test_a_job_that_someone_deletes_is_cancelled(place):
    task = place.start(place.job(FOREVER)).wait_for_log("] waiting")
    place.cluster.delete("Job", place.names("Job")[0], place.name)
    assert task.diagnosis["cause"] == "cancelled"
    assert not place.live_pods()


def test_a_time_to_live_cannot_take_away_a_success_that_nobody_was_watching(place):
    first = place.run(place.job("echo trained", {"ttlSecondsAfterFinished": 0}), deferrable=None, retries=1)
    assert "spec.ttlSecondsAfterFinished is left out" in first.log
    wait_until(lambda: condition(place.the("Job"), "Complete"), "the job to end")
    holds_for(lambda: place.list("Job"), "the job to stay", 1)
    second = first.retry(deferrable=False)
    assert (second.value["state"], "Adopted" in second.log) == ("succeeded", True)
    place.wait_until_gone("Job", "Pod")


@pytest.mark.long
def test_run_timeout_stops_the_job(place):
    task = place.run(place.job(FOREVER), run_timeout=2)
    assert (task.diagnosis["cause"], "run_timeout" in task.diagnosis["message"]) == ("timeout", True)
    assert not place.live_pods()


@pytest.mark.long
def test_the_job_carries_the_deadline_and_the_labels_of_its_task(place):
    task = place.run(place.job(FOREVER), wait_for_completion=False, execution_timeout=timedelta(hours=1))
    job = place.the("Job")
    assert 3000 < job["spec"]["activeDeadlineSeconds"] <= 3630
    assert place.the("Pod")["metadata"]["labels"]["airflow-zernel/job"] == task.value["job"]


@pytest.mark.long
def test_the_hook_leaves_a_manifests_priority_alone(place):
    task = place.run(place.job("true", {"suspend": True}), wait_for_completion=False)
    with pytest.raises(Refused, match="Edit the Job mine-"):
        ZernelKubernetesHook(place.cluster.conn_id).set_priority(task.value["job"], "urgent", place.name)


@pytest.mark.long
def test_a_suspension_is_waited_out(place):
    task = place.start(place.job(f"trap 'exit 1' TERM; {GATED}")).wait_for_log("] waiting")
    name = place.names("Job")[0]
    place.cluster.patch("Job", name, place.name, {"spec": {"suspend": True}})
    task.wait_for_log("Waiting: The Job is suspended")
    place.wait_until_gone("Pod")
    place.cluster.patch("Job", name, place.name, {"spec": {"suspend": False}})
    task.wait_for_log("] waiting", 2)
    place.open_gate()
    assert task.value["state"] == "succeeded"


@pytest.mark.long
def test_a_job_that_finds_no_node_says_why(place):
    task = place.start(place.job("true", resources={"requests": {"cpu": "9999"}}), queue_timeout=8)
    assert task.diagnosis["cause"] == "unschedulable"
    assert "Insufficient cpu" in task.diagnosis["message"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("fields", "cause", "words"),
    [
        ({"image": "testbed.invalid/absent:1", "imagePullPolicy": "Never"}, "image_pull", "absent:1"),
        ({"envFrom": [{"secretRef": {"name": "absent"}}]}, "bad_spec", 'secret "absent" not found'),
        ({"comand": ["true"]}, "bad_spec", "containers[0].comand"),
    ],
    ids=["image", "secret", "misspelt"],
)
def test_what_can_never_start_fails_with_its_cause(place, fields, cause, words):
    task = place.run(place.job("true", **fields))
    assert (task.diagnosis["cause"], words in task.diagnosis["message"]) == (cause, True), task.diagnosis
    place.wait_until_gone("Job", "Pod")


@pytest.mark.long
def test_a_kind_that_the_cluster_lacks_is_named(place):
    task = place.run({**place.job("true"), "apiVersion": "batch/v9"})
    assert "this cluster has no Job in batch/v9" in task.diagnosis["message"]


@pytest.mark.long
def test_what_kubectl_prints_of_a_finished_job_runs_again(place):
    place.run(place.job("echo again"), cleanup="never")
    for kind in ("jobs", "pods"):
        exported = place.cluster.kubectl("get", kind, "-n", place.name, "-o", "yaml", "--show-managed-fields").stdout
        assert "] again" in place.run(exported, namespace=None).log
        wait_until(lambda: len(place.names("Job")) == len(place.names("Pod")) == 1, "only the first job to be left")


@pytest.mark.long
def test_log_dir_keeps_each_pods_log(place, tmp_path):
    task = place.run(place.pod("seq 3"), log_dir=f"file://{tmp_path}/logs")
    (log,) = (tmp_path / "logs" / task.value["job"]).iterdir()
    assert "[pod] 1\n[pod] 2\n[pod] 3\n" in log.read_text()


@pytest.mark.long
def test_a_job_that_refers_to_its_own_name_keeps_it_and_never_takes_anothers(place):
    job = place.job(GATED, env=[{"name": "LEADER", "value": "mine-0.svc"}])
    job["spec"]["template"]["spec"]["subdomain"] = "svc"
    first = place.start(job).wait_for_log("] waiting")
    assert place.names("Job") == ["mine"]
    assert "There is a Job mine in the namespace" in place.run(job).diagnosis["message"]
    place.open_gate()
    assert first.value["state"] == "succeeded"
