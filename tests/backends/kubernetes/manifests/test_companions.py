"""The objects beside a job, on a real API server. Most jobs here are suspended, and so need no pod."""

import base64
import json

import pytest
import yaml

from tests.backends.kubernetes.manifests.place import GATED, document
from tests.support import kube_api
from tests.support.namespaces import RBAC, Namespace
from tests.support.waiting import holds_for, wait_until
from tests.support.workspace import CHECKOUT

CLAIM = document(
    "v1",
    "PersistentVolumeClaim",
    "data",
    spec={"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}},
)


def config(value):
    return document("v1", "ConfigMap", "config", data={"VALUE": value})


def reader(place):
    return place.job("echo got $VALUE", envFrom=[{"configMapRef": {"name": "config"}}])


def hold(place, *companions, **arguments):
    """Start a task whose job goes on until the task is stopped."""
    return place.start([*companions, place.job("true", {"suspend": True})], **arguments).wait_for_log("Starting ")


def stop(task):
    task.mark("failed").wait()


def is_there(place, kind, name):
    found = place.cluster.get(kind, name, place.name)
    return bool(found) and "deletionTimestamp" not in found["metadata"]


def forget_records(place):
    place.cluster.request("DELETE", kube_api.path("ConfigMap", place.name), labelSelector="airflow-zernel/part=record")


@pytest.mark.long
def test_they_come_and_go_with_the_job_and_a_secret_is_shown_nowhere(place):
    secret = "correct-horse"
    job = place.job(f"echo length $(printf $TOKEN | wc -c); {GATED}", envFrom=[{"secretRef": {"name": "token"}}])
    generated = {**config("x"), "metadata": {"generateName": "extra-"}}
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


@pytest.mark.long
def test_one_that_was_there_is_neither_changed_nor_deleted(place):
    before = place.cluster.create(config("theirs"), place.name)
    task = place.run([document("v1", "Namespace", place.name), config("ours"), reader(place)])
    assert "] got theirs" in task.log
    assert "The ConfigMap config exists already, with other content" in task.log
    assert place.cluster.get("ConfigMap", "config", place.name) == before
    assert "deletionTimestamp" not in place.cluster.get("Namespace", place.name)["metadata"]


@pytest.mark.long
@pytest.mark.parametrize("refused", ["Job", "Service"])
def test_they_go_when_the_cluster_refuses_the_job_or_one_of_them(place, refused):
    rest = [place.job("true", comand=[])] if refused == "Job" else [document("v1", "Service"), place.job("true")]
    diagnosis = place.run([config("x"), *rest]).diagnosis
    assert (diagnosis["cause"], f"refuses the {refused}" in diagnosis["message"]) == ("bad_spec", True)
    assert "config" not in place.names("ConfigMap")


@pytest.mark.long
def test_an_account_with_few_rights_may_bring_a_role_and_its_binding(place, request):
    account = Namespace(place.cluster, place.name, place.runner, "Job")
    request.addfinalizer(account.close)
    role, cluster_role = yaml.safe_load_all((CHECKOUT / "docker/role.yaml").read_text())
    role["rules"] += [
        {"apiGroups": [RBAC], "resources": ["roles", "rolebindings"], "verbs": ["get", "create", "delete"]}
    ]
    account.grant(role, cluster_role)
    version, subjects = f"{RBAC}/v1", [{"kind": "ServiceAccount", "name": "default"}]
    lister = document(version, "Role", rules=[{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}])
    binding = document(version, "RoleBinding", subjects=subjects, roleRef={"kind": "Role", "name": "mine"})
    task = hold(place, lister, binding, conn_id=account.conn_id)
    assert len(place.list("RoleBinding", version)) == 2
    stop(task)
    assert len(place.list("RoleBinding", version)) == len(place.list("Role", version)) == 1


@pytest.mark.long
def test_tasks_that_start_and_end_together_share_one_and_the_last_deletes_it(place):
    manifest = [config("same"), place.job("true", {"suspend": True})]
    *others, last = [task.wait_for_log("Starting ") for task in [place.start(manifest) for _ in range(4)]]
    for task in [task.mark("failed") for task in others]:
        task.wait()
    assert is_there(place, "ConfigMap", "config")
    stop(last)
    assert "config" not in place.names("ConfigMap")


@pytest.mark.long
@pytest.mark.parametrize(
    "make", [config, lambda app: document("v1", "Service", spec={"clusterIP": "None", "selector": {"app": app}})]
)
def test_a_task_never_runs_on_another_tasks_content(place, make):
    hold(place, make("first"))
    assert "this manifest gives it other content" in place.run([make("other"), reader(place)]).diagnosis["message"]


@pytest.mark.long
def test_a_shared_one_outlives_its_makers_record(place):
    maker = hold(place, config("same"), retries=1)
    (record,) = place.cluster.list("ConfigMap", place.name, "airflow-zernel/part=record")
    user = hold(place, config("same"))
    maker.drain().wait()
    place.cluster.delete("ConfigMap", record["metadata"]["name"], place.name)
    holds_for(lambda: is_there(place, "ConfigMap", "config"), "the ConfigMap to stay", 1)
    stop(user)
    assert "config" not in place.names("ConfigMap")


@pytest.mark.long
def test_a_shared_one_goes_in_the_end_though_its_maker_was_cleared(place):
    maker, user = hold(place, config("same"), retries=1), hold(place, config("same"))
    cleared = maker.drain().wait().clear().wait_for_log("Starting ")
    stop(user)
    assert is_there(place, "ConfigMap", "config")
    stop(cleared)
    assert "config" not in place.names("ConfigMap")


@pytest.mark.long
def test_they_go_with_a_record_that_someone_deletes(place):
    hold(place, config("x"), wait_for_completion=False).wait()
    forget_records(place)
    wait_until(lambda: "config" not in place.names("ConfigMap"), "the ConfigMap to go", timeout=120)


@pytest.mark.long
def test_one_that_was_left_behind_is_replaced(place):
    left = config("old")
    left["metadata"]["annotations"] = {"airflow-zernel/users": f"{place.name}/long-gone/1"}
    place.cluster.create(left, place.name)
    hold(place, config("new"))
    assert place.cluster.get("ConfigMap", "config", place.name)["data"] == {"VALUE": "new"}


@pytest.mark.long
def test_a_kept_job_leaves_nothing_that_runs_on_or_is_in_the_next_runs_way(place):
    template = {**place.template("true", restart="Always"), "metadata": {"labels": {"app": "store"}}}
    spec = {"replicas": 0, "selector": {"matchLabels": {"app": "store"}}, "template": template}
    store = document("apps/v1", "Deployment", "store", spec=spec)
    failed = place.run([config("monday"), store, place.job("exit 1")], cleanup="on_success")
    assert failed.diagnosis["cause"] == "user_error"
    assert place.list("Job")
    assert not place.list("Deployment", "apps/v1")
    assert "] got tuesday" in place.run([config("tuesday"), reader(place)]).log


@pytest.mark.parametrize("keeper", [0, 1], ids=["by its maker", "by another"])
def test_a_claim_that_was_kept_is_never_deleted(place, keeper):
    tasks = [hold(place, CLAIM, cleanup="on_success" if number == keeper else "always") for number in range(2)]
    for task in tasks:
        stop(task)
    stop(hold(place, CLAIM))
    assert "ownerReferences" not in place.the("PersistentVolumeClaim")["metadata"]
    assert is_there(place, "PersistentVolumeClaim", "data")


@pytest.mark.long
def test_a_claim_that_is_not_kept_goes_with_the_job_after_a_warning(place):
    task = place.run([CLAIM, place.job("true")], cleanup="on_success")
    assert task.value["state"] == "succeeded"
    assert "The PersistentVolumeClaim data is deleted with the job" in task.log
    place.wait_until_gone("PersistentVolumeClaim")


@pytest.mark.long
def test_one_that_a_finalizer_holds_is_not_waited_for_without_end(place):
    held = config("x")
    held["metadata"]["finalizers"] = ["example.test/hold"]
    place.cluster.create(held, place.name)
    place.cluster.delete("ConfigMap", "config", place.name)
    try:
        assert (
            "held by example.test/hold" in place.run([config("x"), reader(place)], start_timeout=2).diagnosis["message"]
        )
    finally:
        place.cluster.patch("ConfigMap", "config", place.name, {"metadata": {"finalizers": None}})
