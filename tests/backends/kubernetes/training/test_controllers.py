"""Kueue, Volcano and Trainer themselves. Each test is selected only on a cluster where its controllers run."""

import os

import pytest

from airflow_zernel.core.errors import BadSpec
from airflow_zernel.hooks.kubernetes import ZernelKubernetesHook
from tests.backends.kubernetes.offline import required_keys, requiring
from tests.support.namespaces import UNTIL_RESTARTED, assert_restarted_for_free, kinds, node_pod
from tests.support.waiting import holds_for, wait_until

KUEUE, VOLCANO = "kueue.x-k8s.io/v1beta2", "scheduling.volcano.sh/v1beta1"
STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
needs = pytest.mark.controller
JOB = pytest.param("Job")
PYTORCHJOB = pytest.param("PyTorchJob", marks=needs("training-operator"))
TRAINJOB = pytest.param("TrainJob", marks=needs("trainer"))
TWO_GPUS = {"nodes": 2, "gpus_per_node": 1}

ALL_REDUCE = """
import torch, torch.distributed as dist
from airflow_zernel import training
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
training.result(total=total.item())
"""


def _for_volcano(runtime):
    runtime["podGroupPolicy"] = {"volcano": {}}
    node_pod(runtime)["schedulerName"] = "volcano"


def queue_in(ns, scheduler):
    """The target's options for a new queue that has room for two GPUs."""
    if scheduler == "volcano":
        name = ns.create_global("Queue", VOLCANO, spec={"capability": {"nvidia.com/gpu": "2"}})
        wait_until(
            lambda: "Open" in ns.cluster.kubectl("get", "queues.scheduling.volcano.sh", name, "-oyaml").stdout, "Open"
        )
        runtime = {"runtime": ns.add_runtime("gang", _for_volcano)} if ns.kind == "TrainJob" else {}
        return {"volcano_queue": name, **runtime}
    ns.create_global("Topology", KUEUE, spec={"levels": [{"nodeLabel": "kubernetes.io/hostname"}]})
    ns.create_global(
        "ResourceFlavor", KUEUE, spec={"nodeLabels": {"kubernetes.io/os": "linux"}, "topologyName": ns.name}
    )
    quotas = {"nvidia.com/gpu": 2, "cpu": 100, "memory": "100Gi"}
    flavor = {"name": ns.name, "resources": [{"name": name, "nominalQuota": quota} for name, quota in quotas.items()]}
    groups = [{"coveredResources": list(quotas), "flavors": [flavor]}]
    preemption = {"withinClusterQueue": "LowerPriority"}
    ns.create_global(
        "ClusterQueue", KUEUE, spec={"namespaceSelector": {}, "resourceGroups": groups, "preemption": preemption}
    )
    ns.create("LocalQueue", "gpus", KUEUE, spec={"clusterQueue": ns.name})
    return {"kueue_queue": "gpus", "topology": "kubernetes.io/hostname"}


def priority(ns, scheduler, name, value):
    kind, version = (
        ("PriorityClass", "scheduling.k8s.io/v1") if scheduler == "volcano" else ("WorkloadPriorityClass", KUEUE)
    )
    return ns.create_global(kind, version, f"-{name}", value=value)


def waiting_job(ns):
    return max(ns.list(ns.kind), key=lambda job: job["metadata"]["creationTimestamp"])


def schedulers(test):
    marked = [pytest.param(name, marks=needs(name)) for name in ("kueue", "volcano")]
    return kinds(JOB, PYTORCHJOB, TRAINJOB)(pytest.mark.parametrize("scheduler", marked)(test))


@kinds(PYTORCHJOB, TRAINJOB)
def test_two_nodes_train_under_the_controller(ns):
    assert ns.run(ALL_REDUCE, nodes=2, launcher="torchrun").value["result"] == {"total": 3}
    ns.wait_until_clean()


@kinds(PYTORCHJOB, TRAINJOB)
def test_the_controllers_pods_opt_out_of_istio_and_of_the_autoscaler(ns):
    ns.start_training()

    for metadata in (pod["metadata"] for pod in ns.list("Pod")):
        assert metadata["labels"]["sidecar.istio.io/inject"] == "false"
        assert metadata["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"


@needs("volcano")
@kinds(PYTORCHJOB)
def test_a_job_that_its_operator_puts_in_volcanos_queue_waits_for_queue_timeout_alone(ns):
    diagnosis = ns.run(gpus_per_node=1000, queue_timeout=30, start_timeout=15).diagnosis

    assert diagnosis["cause"] == "unschedulable"
    assert "Volcano has not admitted the job to the queue default" in diagnosis["message"]


@schedulers
def test_a_queued_job_gives_the_schedulers_reason_and_runs_once_the_one_before_it_is_cancelled(ns, scheduler):
    queue = queue_in(ns, scheduler)
    first = ns.start_training(queue, gpus_per_node=1)
    second = ns.start(options=queue, **TWO_GPUS)

    second.wait_for_log("insufficient unused quota" if scheduler == "kueue" else "quota insufficient")

    def is_queued():  # It counts as starting for as long as a slow controller has done nothing.
        return second.log.rfind("is now starting") <= second.log.rfind("is now queued")

    wait_until(is_queued, "the job to count as queued")
    holds_for(is_queued, "the job is still queued", 8)
    assert first.mark("failed").error

    assert second.value["seconds"]["queued"] >= 7
    assert second.log.count("hello from rank") == 2
    assert "does not queue" not in second.log
    ns.wait_until_clean()


@schedulers
def test_a_failure_in_a_queue_is_named(ns, scheduler):
    script = "import os, time; time.sleep(600) if os.environ['RANK'] == '0' else exit('the batch is empty')"
    diagnosis = ns.run(script, queue_in(ns, scheduler), **TWO_GPUS).diagnosis

    assert (diagnosis["cause"], diagnosis["rank"]) == ("user_error", 1)
    ns.wait_until_clean()


@pytest.mark.parametrize("scheduler", [pytest.param(name, marks=needs(name)) for name in ("kueue", "volcano")])
def test_a_misspelt_queue_is_an_error(ns, scheduler):
    assert "'none-such'. Those that exist" in ns.run(options={f"{scheduler}_queue": "none-such"}).diagnosis["message"]


@needs("kueue")
@kinds(JOB, PYTORCHJOB, TRAINJOB)
def test_a_job_whose_priority_is_raised_preempts_another_which_then_resumes(ns):
    low = {**queue_in(ns, "kueue"), "priority_class": priority(ns, "kueue", "low", 1)}
    victim = ns.start_training(low, gpus_per_node=1, stall_timeout=300)
    urgent = ns.start(options=low, **TWO_GPUS).wait_for_log("insufficient unused quota")

    job = waiting_job(ns)["metadata"]["labels"]["airflow-zernel/job"]
    with pytest.raises(BadSpec, match="no WorkloadPriorityClass 'hihg'"):
        ZernelKubernetesHook(ns.conn_id).set_priority(job, "hihg")
    ZernelKubernetesHook(ns.conn_id).set_priority(job, priority(ns, "kueue", "high", 1000))

    assert urgent.value["restarts"] == 0
    assert_restarted_for_free(ns, victim)
    assert "was suspended: Preempted to accommodate" in victim.log


@needs("volcano")
@kinds(JOB, PYTORCHJOB, TRAINJOB)
def test_a_job_whose_priority_is_raised_overtakes_another_in_a_volcano_queue(ns):
    queue = queue_in(ns, "volcano")
    running = ns.start_training(queue, gpus_per_node=1)
    earlier = ns.start(UNTIL_RESTARTED, queue, **TWO_GPUS).wait_for_log("quota insufficient")
    later = ns.start(options=queue, **TWO_GPUS).wait_for_log("quota insufficient")

    job = later.log.split("Starting ")[1].split("-1.")[0]
    ZernelKubernetesHook(ns.conn_id).set_priority(job, priority(ns, "volcano", "high", 1000))
    running.mark("failed")

    assert later.value["state"] == "succeeded"
    assert not earlier.done


@pytest.mark.optin
@pytest.mark.skipif(
    not os.environ.get("ZERNEL_TEST_VOLCANO_PREEMPTS"),
    reason="set ZERNEL_TEST_VOLCANO_PREEMPTS=1 if Volcano's actions are 'allocate, preempt', unlike a stock one's",
)
@pytest.mark.exclusive
@needs("volcano")
@kinds(JOB, PYTORCHJOB)
def test_a_preemption_by_volcano_costs_nothing(ns):
    node = ns.cluster.list("Node")[0]
    on_it = {"volcano_queue": "default", "node_selector": {"kubernetes.io/hostname": node["metadata"]["name"]}}
    half = {"gpus_per_node": int(node["status"]["allocatable"]["nvidia.com/gpu"]) // 2, "procs_per_node": 1}
    victim = ns.start_training(on_it, **half)
    urgent = ns.start(options={**on_it, "priority_class": priority(ns, "volcano", "high", 1000)}, nodes=2, **half)

    assert urgent.value["restarts"] == 0
    assert_restarted_for_free(ns, victim)


def with_initializer(ns, program):
    container = {"name": "dataset-initializer", "image": ns.cluster.image, "command": ["python3", "-c", program]}
    container["volumeMounts"] = [{"name": "initializer", "mountPath": "/workspace"}]  # Trainer insists on it.
    volumes = [{"name": "initializer", "emptyDir": {}}]
    pod = {"spec": {"restartPolicy": "Never", "containers": [container], "volumes": volumes}}
    job = {"metadata": {"labels": {STEP: "dataset-initializer"}}, "spec": {"backoffLimit": 0, "template": pod}}

    def change(spec):
        jobs = spec["template"]["spec"]["replicatedJobs"]
        jobs[0]["dependsOn"] = [{"name": "dataset-initializer", "status": "Complete"}]
        jobs.insert(0, {"name": "dataset-initializer", "template": job})

    return {"runtime": {"name": ns.add_runtime("fetching", change), "dataset": "s3://corpus/2030"}}


@kinds(TRAINJOB)
def test_an_initializer_runs_first_and_is_logged(ns):
    task = ns.run(options=with_initializer(ns, "import os; print('fetching', os.environ['STORAGE_URI'])"), nodes=2)

    assert task.value["state"] == "succeeded"
    assert task.log.count("[dataset-initializer] fetching s3://corpus/2030") == 1


@kinds(TRAINJOB)
def test_a_failed_initializer_fails_the_task_with_its_output(ns):
    task = ns.run(options=with_initializer(ns, "exit('no such bucket')"))

    assert "Container dataset-initializer" in task.diagnosis["message"]
    assert "[dataset-initializer] no such bucket" in task.log


@kinds(TRAINJOB)
def test_the_peers_that_a_runtime_without_retries_deletes_do_not_pass_for_preempted(ns):
    def change(spec):
        job = spec["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
        job["backoffLimit"], job["template"]["spec"]["restartPolicy"] = 0, "Never"

    script = """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600) if os.environ["RANK"] == "0" else time.sleep(1) or exit("the batch is empty")
    """
    task = ns.run(script, {"runtime": ns.add_runtime("once", change)}, nodes=2, stop_grace=10)

    assert (task.diagnosis["cause"], task.diagnosis["rank"]) == ("user_error", 1)


@kinds(TRAINJOB)
def test_a_runtime_with_a_time_to_live_trains_once(ns):
    runtime = ns.add_runtime("brief", lambda spec: spec["template"]["spec"].update(ttlSecondsAfterFinished=3))
    task = ns.run(options={"runtime": runtime}, cleanup="never")

    assert task.log.count("hello from rank") == 1
    wait_until(lambda: not ns.list("Pod"), "the JobSet to expire")
    holds_for(lambda: not ns.list("Pod"), "no pod comes back", 5)


@kinds(TRAINJOB)
def test_a_cluster_runtime_is_found(ns):
    assert ns.run(options={"runtime": "torch-distributed"}).value["state"] == "succeeded"


@kinds(TRAINJOB)
def test_a_pod_keeps_its_runtimes_tolerations_and_affinity(ns):
    placement = {"tolerations": [{"key": "pool", "operator": "Exists"}], **requiring("kubernetes.io/os")}
    runtime = ns.add_runtime("pooled", lambda spec: node_pod(spec).update(placement))
    ns.start_training({"runtime": runtime, "pod_template": requiring("kubernetes.io/arch")}, nodes=1, gpus_per_node=1)
    (pod,) = ns.list("Pod")

    assert {"pool", "nvidia.com/gpu"} <= {each["key"] for each in pod["spec"]["tolerations"]}
    assert required_keys(pod["spec"]) == [["kubernetes.io/os", "kubernetes.io/arch"]]
