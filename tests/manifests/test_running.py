"""The real operator on real pods, with the kinds whose controllers every cluster has."""

import asyncio
import base64
import json
import re
from datetime import timedelta

import pytest

from airflow_zernel import ZernelKubernetesHook
from airflow_zernel.core.errors import Refused
from airflow_zernel.exceptions import ScriptFailed
from airflow_zernel.triggers.job import ZernelJobTrigger
from tests.manifests.place import FOREVER, GATED, document
from tests.support.waiting import holds_for, wait_until

INDEXED = {"completionMode": "Indexed", "completions": 2, "parallelism": 2}


def printed(task):
    return re.findall(r"(?m)^\[([\w/-]+)\] (.*)$", task.log)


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


def test_a_failure_is_blamed_on_its_pod_and_its_peer_is_stopped(place):
    fail = "sleep 2; echo 'ModuleNotFoundError: No module named x'; exit 3"
    task = place.run(place.job(f"[ $JOB_COMPLETION_INDEX = 0 ] || {{ {fail}; }}; {FOREVER}", INDEXED))
    assert isinstance(task.error, ScriptFailed)
    assert (task.diagnosis["cause"], task.diagnosis["rank"]) == ("import_error", None)
    assert re.search(r"mine-\w+-1-1-\w+", task.diagnosis["message"])
    assert "No module named x" in task.diagnosis["message"]
    assert task.diagnosis["host"]
    assert not place.live_pods()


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


def test_a_pod_that_its_job_retries_is_no_failure(place):
    task = place.start(place.job(GATED, {"backoffLimit": 1})).wait_for_log("] waiting")
    place.cluster.evict(place.live_pods()[0], place.name)
    task.wait_for_log("] waiting", 2)
    place.open_gate()
    assert task.value["restarts"] == 0


def test_an_evicted_pod_that_exits_0_is_no_success_and_is_not_run_again(place):
    task = place.start(place.pod(FOREVER.replace("143", "0"))).wait_for_log("] waiting")
    place.cluster.evict(place.live_pods()[0], place.name)
    assert task.diagnosis["cause"] == "preempted"
    assert task.log.count("] waiting") == 1


def test_a_pod_past_its_memory_limit(place):
    task = place.run(place.pod("python3 -c 'bytearray(b\"x\" * 2**29)'", resources={"limits": {"memory": "40Mi"}}))
    assert task.diagnosis["cause"] == "host_out_of_memory"


def test_a_retry_adopts_the_job_and_its_log_goes_on_where_it_was(place):
    first = place.start(place.job(f"seq 300; {GATED}; seq 301 600; exit 1"), retries=1).wait_for_log("] waiting")
    uid = place.the("Job")["metadata"]["uid"]
    second = first.drain().wait().retry().wait_for_log("Adopted")
    assert place.the("Job")["metadata"]["uid"] == uid
    place.open_gate()
    assert second.diagnosis["message"].endswith("\n600")
    assert [int(line) for task in (first, second) for _, line in printed(task) if line.isdigit()] == [*range(1, 601)]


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


def test_a_clear_stops_the_job_before_it_starts_another(place):
    first = place.start(place.job(FOREVER), retries=1).wait_for_log("] waiting")
    old = place.live_pods()
    second = first.drain().wait().clear(manifest=place.job(GATED)).wait_for_log("Starting ")
    assert not set(old) & set(place.live_pods())
    second.wait_for_log("] waiting").mark("failed").wait()
    assert not place.live_pods()
    place.wait_until_gone("Job", "Pod")


def test_a_job_that_someone_deletes_is_cancelled(place):
    task = place.start(place.job(FOREVER)).wait_for_log("] waiting")
    place.cluster.delete("Job", place.names("Job")[0], place.name)
    assert task.diagnosis["cause"] == "cancelled"
    assert not place.live_pods()


def test_a_time_to_live_of_nothing_does_not_hide_the_success(place):
    task = place.start(place.job(GATED, {"ttlSecondsAfterFinished": 0})).wait_for_log("] waiting")
    place.open_gate()
    assert task.value["state"] == "succeeded"


def test_run_timeout_stops_the_job(place):
    task = place.run(place.job(FOREVER), run_timeout=2)
    assert (task.diagnosis["cause"], "run_timeout" in task.diagnosis["message"]) == ("timeout", True)
    assert not place.live_pods()


def test_the_job_carries_the_deadline_and_the_labels_of_its_task(place):
    task = place.run(place.job(FOREVER), wait_for_completion=False, execution_timeout=timedelta(hours=1))
    job = place.the("Job")
    assert 3000 < job["spec"]["activeDeadlineSeconds"] <= 3630
    assert place.the("Pod")["metadata"]["labels"]["airflow-zernel/job"] == task.value["job"]


def test_the_hook_leaves_a_manifests_priority_alone(place):
    task = place.run(place.job("true", {"suspend": True}), wait_for_completion=False)
    with pytest.raises(Refused, match="Edit the Job mine-"):
        ZernelKubernetesHook(place.cluster.conn_id).set_priority(task.value["job"], "urgent", place.name)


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


def test_a_job_that_finds_no_node_says_why(place):
    task = place.start(place.job("true", resources={"requests": {"cpu": "9999"}}), queue_timeout=8)
    assert task.diagnosis["cause"] == "unschedulable"
    assert "Insufficient cpu" in task.diagnosis["message"]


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


def test_a_kind_that_the_cluster_lacks_is_named(place):
    task = place.run({**place.job("true"), "apiVersion": "batch/v9"})
    assert "this cluster has no Job in batch/v9" in task.diagnosis["message"]


def test_what_kubectl_prints_of_a_finished_job_runs_again(place):
    place.run(place.job("echo again"), cleanup="never")
    for kind in ("jobs", "pods"):
        exported = place.cluster.kubectl("get", kind, "-n", place.name, "-o", "yaml", "--show-managed-fields").stdout
        assert "] again" in place.run(exported, namespace=None).log
        wait_until(lambda: len(place.names("Job")) == len(place.names("Pod")) == 1, "only the first job to be left")


def test_log_dir_keeps_each_pods_log(place, tmp_path):
    task = place.run(place.pod("seq 3"), log_dir=f"file://{tmp_path}/logs")
    (log,) = (tmp_path / "logs" / task.value["job"]).iterdir()
    assert "[pod] 1\n[pod] 2\n[pod] 3\n" in log.read_text()


def test_a_job_that_refers_to_its_own_name_keeps_it_and_never_takes_anothers(place):
    job = place.job(GATED, env=[{"name": "LEADER", "value": "mine-0.svc"}])
    first = place.start(job).wait_for_log("] waiting")
    assert place.names("Job") == ["mine"]
    assert "There is a Job mine in the namespace" in place.run(job).diagnosis["message"]
    place.open_gate()
    assert first.value["state"] == "succeeded"


class TestObjectsBesideTheJob:
    @staticmethod
    def config(value, name="config"):
        return document("v1", "ConfigMap", name, data={"VALUE": value})

    @staticmethod
    def reader(place, script="true"):
        return place.job(f"echo got $VALUE; {script}", envFrom=[{"configMapRef": {"name": "config"}}])

    def test_they_come_and_go_with_it_and_a_secret_is_shown_nowhere(self, place):
        secret = "correct-horse"
        job = place.job(f"echo length $(printf $TOKEN | wc -c); {GATED}", envFrom=[{"secretRef": {"name": "token"}}])
        generated = {**self.config("x"), "metadata": {"generateName": "extra-"}}
        wide = document("scheduling.k8s.io/v1", "PriorityClass", place.name, value=1)
        job["spec"]["template"]["spec"]["priorityClassName"] = place.name
        task = place.start([job, document("v1", "Secret", "token", stringData={"TOKEN": secret}), generated, wide])
        task.wait_for_log("] waiting")
        assert any(name.startswith("extra-") for name in place.names("ConfigMap"))
        seen = json.dumps([task.log, task.operator.manifest, task.xcoms, place.list("ConfigMap"), place.list("Job")])
        assert "] length 13" in seen
        assert secret not in seen
        assert base64.b64encode(secret.encode()).decode() not in seen
        place.open_gate()
        assert task.value["state"] == "succeeded"
        assert not place.names("Secret")
        assert not any(name.startswith("extra-") for name in place.names("ConfigMap"))
        assert place.cluster.kubectl("get", "priorityclass", place.name, check=False).returncode

    def test_one_that_was_there_is_neither_changed_nor_deleted(self, place):
        before = place.cluster.create(self.config("theirs"), place.name)
        task = place.run([document("v1", "Namespace", place.name), self.config("ours"), self.reader(place)])
        assert "] got theirs" in task.log
        assert "the ConfigMap config exists already, with other data" in task.log
        assert place.cluster.get("ConfigMap", "config", place.name) == before
        assert "deletionTimestamp" not in place.cluster.get("Namespace", place.name)["metadata"]

    def test_tasks_share_one_only_if_it_is_the_same_and_the_last_deletes_it(self, place):
        manifest = [self.config("same"), self.reader(place, FOREVER)]
        first = place.start(manifest).wait_for_log("] got same")
        second = place.start(manifest).wait_for_log("] got same")
        other = place.run([self.config("other"), self.reader(place)])
        assert "has other data than this manifest gives it" in other.diagnosis["message"]
        first.mark("failed").wait()
        holds_for(lambda: "config" in place.names("ConfigMap"), "the ConfigMap to stay", 0.5)
        second.mark("failed").wait()
        assert "config" not in place.names("ConfigMap")

    def test_they_go_when_the_cluster_refuses_the_job(self, place):
        task = place.run([self.config("x"), place.job("true", comand=[])])
        assert task.diagnosis["cause"] == "bad_spec"
        assert "config" not in place.names("ConfigMap")
