"""From the target's options to the pod."""

import json
import re

import pytest
import yaml
from kubernetes import client

from airflow_zernel.backends.kubernetes.training.building.arguments import resolve
from airflow_zernel.backends.kubernetes.training.building.pod import node_plan
from airflow_zernel.backends.kubernetes.training.building.presets import PRESETS
from airflow_zernel.backends.kubernetes.training.strategy import builder_for
from airflow_zernel.core.errors import BadSpec
from tests.backends.kubernetes.offline import draft, env, main, manifests, mounted, pod, required_keys, requiring

TEMPLATE = """\
# A pod as kubectl prints it
apiVersion: v1
kind: Pod
metadata:
  name: by-hand
  creationTimestamp: null
  annotations: {since: 2024-01-02, at: 12:30, team: "équipe"}
spec:
  containers:
    - name: base
      image: base:1
      resources: {requests: {cpu: 0.5}}
status: {phase: Running}
"""


def test_the_defaults_suit_training():
    template = pod(gpus_per_node=8, stop_grace=120)

    assert mounted(template, "/dev/shm") == {"emptyDir": {"medium": "Memory"}}
    assert template["spec"]["tolerations"] == [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}]
    assert template["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert template["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert main(template)["resources"]["limits"] == {"nvidia.com/gpu": "8"}
    assert template["spec"]["terminationGracePeriodSeconds"] > 120


def test_a_user_who_opts_into_istio_is_not_overruled_by_our_label():
    metadata = pod({"annotations": {"sidecar.istio.io/inject": "true"}})["metadata"]
    assert "sidecar.istio.io/inject" not in metadata["labels"]


@pytest.mark.parametrize(
    ("resource", "taint"), [("amd.com/gpu", "amd.com/gpu"), ("nvidia.com/mig-1g.10gb", "nvidia.com/gpu")]
)
def test_other_gpus_are_requested_and_tolerated(resource, taint):
    template = pod({"gpu_resource": resource, "extra_resources": {"rdma/ib": 1}}, gpus_per_node=2)

    assert main(template)["resources"]["limits"] == {resource: "2", "rdma/ib": "1"}
    assert template["spec"]["tolerations"][0]["key"] == taint


@pytest.mark.parametrize(
    ("options", "defaults"),
    [
        ({"gpu_resource": False}, {"gpu_resource": "amd.com/gpu"}),
        ({"gpu_resource": "False"}, {}),
        ({}, {"gpu_resource": False}),
    ],
    ids=["argument", "rendered", "connection"],
)
def test_gpus_can_be_counted_without_being_requested(options, defaults):
    template = pod(options, defaults=defaults, gpus_per_node=2)

    assert "resources" not in main(template)
    assert template["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"


@pytest.mark.parametrize("value", [True, "True", 0, "", "two words"])
def test_a_gpu_resource_that_is_neither_a_name_nor_false_is_refused(value):
    with pytest.raises(BadSpec, match=r"gpu_resource: should be a resource such as 'amd\.com/gpu', or False"):
        draft({"gpu_resource": value})


def test_two_mounts_of_one_claim_share_a_volume():
    data = {"persistentVolumeClaim": {"claimName": "data"}, "subPath": "2030", "readOnly": True}
    shared = {"hostPath": {"path": "/fs"}, "mountPropagation": "HostToContainer"}
    template = pod({"volumes": {"/all": "pvc:data", "/year": data, "/fs": shared}})

    assert (mounted(template, "/year"), mounted(template, "/fs")) == (data, shared)
    assert sum("persistentVolumeClaim" in volume for volume in template["spec"]["volumes"]) == 1


def test_a_claim_that_the_template_mounts_too_is_one_volume_and_stays_read_only_there():
    given = {
        "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "data", "readOnly": True}}],
        "containers": [{"volumeMounts": [{"name": "shared", "mountPath": "/data"}]}],
    }
    template = pod({"pod_template": given, "volumes": {"/ckpt": "pvc:data"}})

    assert mounted(template, "/ckpt") == {"persistentVolumeClaim": {"claimName": "data"}}
    assert mounted(template, "/data") == {"persistentVolumeClaim": {"claimName": "data"}, "readOnly": True}
    assert sum("persistentVolumeClaim" in volume for volume in template["spec"]["volumes"]) == 1


def test_true_and_false_are_spelt_as_kubernetes_does():
    template = pod({"node_selector": {"spot": True}, "annotations": {"sidecar.istio.io/inject": False}})

    assert template["spec"]["nodeSelector"] == {"spot": "true"}
    assert template["metadata"]["annotations"]["sidecar.istio.io/inject"] == "false"


def test_arguments_win_over_the_template_and_the_rest_of_it_stays():
    given = {
        "nodeSelector": {"pool": "old", "zone": "a"},
        "tolerations": [{"key": "spot"}],
        "restartPolicy": "Always",
        "volumes": [{"name": "old", "persistentVolumeClaim": {"claimName": "old"}}, {"name": "kept", "emptyDir": {}}],
        "containers": [
            {"name": "logger", "image": "logger:1"},
            {
                "name": "pytorch",
                "image": "old:1",
                "env": [{"name": "KEY", "value": "old"}, {"name": "KEPT", "value": "1"}],
                "volumeMounts": [{"name": "old", "mountPath": "/data"}, {"name": "kept", "mountPath": "/kept"}],
            },
        ],
    }
    options = {"node_selector": {"pool": "new"}, "tolerations": {"key": "gpu"}, "volumes": {"/data": "pvc:new"}}
    template = pod({"pod_template": given, **options}, secrets={"KEY": "k8s:keys/key"})
    spec = template["spec"]

    assert [(each["name"], each["image"]) for each in spec["containers"]] == [
        ("trainer", "ranker:1"),
        ("logger", "logger:1"),
    ]
    assert env(main(template)) == {"KEY": {"secretKeyRef": {"name": "keys", "key": "key"}}, "KEPT": "1"}
    assert (spec["nodeSelector"], spec["restartPolicy"]) == ({"pool": "new", "zone": "a"}, "Never")
    assert spec["tolerations"] == [{"key": "spot"}, {"key": "gpu"}]
    assert mounted(template, "/data") == {"persistentVolumeClaim": {"claimName": "new"}}
    assert mounted(template, "/kept") == {"emptyDir": {}}
    assert "old" not in [volume["name"] for volume in spec["volumes"]]


def test_node_affinities_are_intersected_and_faulty_nodes_only_avoided():
    template = pod(
        {"pod_template": requiring("data")}, defaults={"pod_template": requiring("a", "b")}, record={"avoid": ["n7"]}
    )
    affinity = template["spec"]["affinity"]["nodeAffinity"]

    assert required_keys(template["spec"]) == [["a", "data"], ["b", "data"]]
    (preferred,) = affinity["preferredDuringSchedulingIgnoredDuringExecution"]
    assert preferred["preference"] == {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n7"]}]}


FORMS = {
    "text": lambda folder: TEMPLATE,
    "file": lambda folder: (folder / "pod.yaml").write_text(TEMPLATE, "utf-8") and "pod.yaml",
    "windows": lambda folder: (folder / "pod.yaml").write_text(TEMPLATE, "utf-8-sig", newline="\r\n") and "pod.yaml",
    "powershell": lambda folder: (folder / "pod.yaml").write_text(TEMPLATE, "utf-16") and folder / "pod.yaml",
    "model": lambda folder: client.V1Pod(
        metadata=client.V1ObjectMeta(annotations={"since": "2024-01-02", "at": "12:30", "team": "équipe"}),
        spec=client.V1PodSpec(
            containers=[
                client.V1Container(
                    name="base", image="base:1", resources=client.V1ResourceRequirements(requests={"cpu": "0.5"})
                )
            ]
        ),
    ),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_a_template_reads_the_same(form, tmp_path):
    backend, _ = draft({"pod_template": form(tmp_path)}, folder=tmp_path)

    assert backend.target["pod_template"] == {
        "metadata": {"annotations": {"since": "2024-01-02", "at": "12:30", "team": "équipe"}},
        "spec": {"containers": [{"name": "trainer", "image": "base:1", "resources": {"requests": {"cpu": "0.5"}}}]},
    }


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))
MISTAKES = [
    ({"memory": 64}, "memory.*unit"),
    ({"memory": "64GB"}, "memory.*quantity"),
    ({"cpu": {"requests": 1}}, r"cpu\['requests'\]: there is no such option"),
    ({"kind": "pytorchjob"}, "kind: should be one of .*PyTorchJob"),
    ({"kind": "TrainJob"}, "runtime: .*needs one"),
    ({"runtime": "torch-distributed"}, "runtime: only a TrainJob"),
    ({"volumes": {"data": "pvc:data"}}, "volumes.*absolute path"),
    ({"volumes": {"/data": "data"}}, "volumes.*'pvc:NAME'"),
    ({"volumes": {"/data": {"nfs": {}, "subpath": "a"}}}, "volumes.*nfs and subpath"),
    ({"labels": {"team": "a b"}}, r"labels\['team'\]"),
    ({"labels": {"airflow-zernel/job": "x"}}, "should not start with airflow-zernel/"),
    ({"env_from": ["keys"]}, "env_from.*'secret:NAME'"),
    ({"topology": "rack"}, "topology: .*kueue_queue"),
    ({"kueue_queue": "a", "volcano_queue": "b"}, "one queue"),
    ({"network": "infiniband"}, "network.*'gke-tcpxo'"),
    ({"pod_template": "no-such.yaml"}, "no-such.yaml"),
    ({"pod_template": "spec:\n  a: 1\n b: 2\n"}, "line 3"),
    ({"pod_template": "spec: {}\nspec: {}\n"}, "spec.* twice"),
    ({"pod_template": "spec: {}\n---\nspec: {}\n"}, "one pod"),
    ({"pod_template": BOMB}, "alias"),
    ({"pod_template": {"spec": {}, "metadta": {}}}, "'metadta'. Did you mean metadata"),
    ({"pod_template": {"kind": "Deployment"}}, "not a Deployment"),
    ({"pod_template": {"containers": {"name": "a"}}}, "containers: should be a list"),
    ({"pod_template": {"volumes": [{"name": 2030}]}}, r"volumes\[0\].name: should be text"),
    ({"pod_template": {"containers": [{"command": ["sleep"]}]}}, "would never run"),
]


@pytest.mark.parametrize(("options", "pattern"), MISTAKES)
def test_a_mistake_is_named(options, pattern):
    with pytest.raises(BadSpec, match=f"(?s){pattern}"):
        manifests(options)


def test_an_image_is_required_unless_the_template_has_one():
    assert main(pod({"pod_template": TEMPLATE}, image=None))["image"] == "base:1"
    with pytest.raises(BadSpec, match="image: "):
        pod(image=None)


def test_a_task_adds_to_the_connections_defaults_and_a_running_job_keeps_its_own(tmp_path):
    defaults = {
        "namespace": "ml",
        "cpu": 4,
        "labels": {"org": "a", "team": "a"},
        "kind": "TrainJob",
        "runtime": "torch",
    }
    backend, _ = draft({"labels": {"team": "b"}, "cpu": "8"}, defaults=defaults)
    target = json.loads(json.dumps(backend.target))

    assert (target["namespace"], target["kind"], target["labels"]) == ("ml", "Job", {"org": "a", "team": "b"})
    assert target["cpu"] == {"request": "8", "limit": "8"}
    assert resolve(target, {"shm": "1Gi", "namespace": "elsewhere"}, tmp_path).as_target() == target


def test_the_connections_runtime_is_only_for_trainjobs(tmp_path):
    assert resolve({}, {"runtime": "torch"}, tmp_path).runtime is None
    assert resolve({"kind": "TrainJob"}, {"runtime": "torch"}, tmp_path).runtime.name == "torch"


@pytest.mark.parametrize("defaults", [{"memry": "1Gi"}, {"memory": "lots"}])
def test_a_mistake_in_the_connection_says_where_it_is(defaults):
    with pytest.raises(BadSpec, match="connection"):
        draft(defaults=defaults)


def test_names_and_labels_are_valid_and_distinct_for_any_task():
    tasks = [
        {"dag_id": "Ünï cödé" * 30, "task_id": "group." * 40 + end, "run_id": "manual__2030-01-02T00:00:00+00:00"}
        for end in "ab"
    ]
    tasks += [{"dag_id": "9", "task_id": "_", "map_index": index} for index in (1, 2)]
    found = [
        manifests({"kind": kind, **extra}, task=task, record={"generation": 999})[0]["metadata"]
        for task in tasks
        for kind, extra in [("Job", {}), ("TrainJob", {"runtime": "r"})]
    ]

    assert len({each["labels"]["airflow-zernel/job"] for each in found}) == len(tasks)
    assert found[0]["labels"]["airflow-zernel/task-id"] != found[2]["labels"]["airflow-zernel/task-id"]
    assert found[0]["annotations"]["airflow-zernel/run-id"] == tasks[0]["run_id"]
    for metadata in found:
        assert re.fullmatch(r"[a-z][a-z0-9-]{0,47}", metadata["name"])
        assert all(re.fullmatch(r"(?a)[^\W_]([\w.-]{0,61}[^\W_])?", value) for value in metadata["labels"].values())
    assert all(len(f"{each['name']}-dataset-initializer-0-0-abcde") <= 63 for each in found[1::2])


@pytest.mark.parametrize(("nodes", "replicas"), [(1, {"Master": 1}), (4, {"Master": 1, "Worker": 3})])
def test_a_pytorchjob_has_a_master_and_the_rest_as_workers(nodes, replicas):
    (job,) = manifests({"kind": "PyTorchJob"}, nodes=nodes)
    assert {role: each["replicas"] for role, each in job["spec"]["pytorchReplicaSpecs"].items()} == replicas


def test_a_workers_wait_for_the_master_suits_a_quota_and_holds_no_device():
    (job,) = manifests({"kind": "PyTorchJob", "cpu": 4, "memory": {"limit": "8Gi"}}, nodes=2, gpus_per_node=8)
    replicas = job["spec"]["pytorchReplicaSpecs"]
    (wait,) = replicas["Worker"]["template"]["spec"]["initContainers"]

    assert wait["resources"] == {"requests": {"cpu": "4"}, "limits": {"cpu": "4", "memory": "8Gi"}}
    assert "initContainers" not in replicas["Master"]["template"]["spec"]


def test_kueue_gets_the_queue_the_workload_priority_and_the_topology():
    options = {"kind": "PyTorchJob", "kueue_queue": "gpus", "priority_class": "high", "topology": {"preferred": "rack"}}
    (job,) = manifests(options, nodes=2)

    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "gpus"
    assert job["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "high"
    for replica in job["spec"]["pytorchReplicaSpecs"].values():
        annotations = replica["template"]["metadata"]["annotations"]
        assert annotations["kueue.x-k8s.io/podset-preferred-topology"] == "rack"
        assert annotations["kueue.x-k8s.io/podset-group-name"]
        assert "priorityClassName" not in replica["template"]["spec"]


def test_volcano_gets_the_whole_job_as_its_gang():
    options = {"volcano_queue": "research", "priority_class": "high", "cpu": "500m", "memory": {"request": "1Gi"}}
    job, _, group = manifests(options, nodes=3, gpus_per_node=2)

    resources = {"cpu": "1.5", "memory": str(3 * 2**30), "nvidia.com/gpu": "6"}
    assert group["spec"] == {
        "queue": "research",
        "minMember": 3,
        "minResources": resources,
        "priorityClassName": "high",
    }
    assert job["spec"]["template"]["spec"]["schedulerName"] == "volcano"
    assert (
        job["spec"]["template"]["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == group["metadata"]["name"]
    )


def test_tcpxo_has_its_sidecar_devices_and_networks():
    template = pod({"network": {"preset": "gke-tcpxo", "networks": ["net-a", "net-b"], "image": "daemon:2"}})
    annotations, (daemon,) = template["metadata"]["annotations"], template["spec"]["initContainers"]

    assert json.loads(annotations["networking.gke.io/interfaces"]) == [
        {"interfaceName": "eth0", "network": "default"},
        {"interfaceName": "eth1", "network": "net-a"},
        {"interfaceName": "eth2", "network": "net-b"},
    ]
    devices = [each["path"] for each in yaml.safe_load(annotations[f"devices.gke.io/container.{daemon['name']}"])]
    assert (len(devices), devices[0], devices[-1]) == (11, "/dev/nvidia0", "/dev/dmabuf_import_helper")
    assert (daemon["image"], daemon["restartPolicy"]) == ("daemon:2", "Always")
    assert daemon["securityContext"]["capabilities"]["add"] == ["NET_ADMIN", "NET_BIND_SERVICE"]
    devices_folder = env(main(template))["NCCL_FASTRAK_LLCM_DEVICE_DIRECTORY"]
    assert mounted(template, devices_folder) == {"hostPath": {"path": "/dev/aperture_devices"}}


def test_rdma_sources_its_nccl_settings_and_the_users_own_win():
    options, spec = {"network": "gke-rdma"}, {"env": {"NCCL_NET": "my net"}, "setup": "pip list"}
    _, record = draft(options, **spec)
    plan = node_plan(builder_for(record).options, record, [], node="N", leader="leader")

    assert mounted(pod(options), "/usr/local/gib") == {"hostPath": {"path": "/home/kubernetes/bin/gib"}}
    assert plan.setup == ". /usr/local/gib/scripts/set_nccl_env.sh\nexport 'NCCL_NET=my net'\npip list"


def test_the_number_of_efa_devices_can_be_changed():
    options = {"network": "aws-efa", "cpu": 8, "extra_resources": {"vpc.amazonaws.com/efa": 4}}
    resources = main(pod(options))["resources"]

    assert resources["requests"] == {"vpc.amazonaws.com/efa": "4", "hugepages-2Mi": "5120Mi", "cpu": "8"}
    assert resources["limits"] == resources["requests"]


def test_a_bucket_turns_on_cloud_storage_fuse():
    template = pod({"volumes": {"/data": "gcs:corpus"}})

    assert mounted(template, "/data")["csi"]["volumeAttributes"]["bucketName"] == "corpus"
    assert template["metadata"]["annotations"]["gke-gcsfuse/volumes"] == "true"
    assert "gke-gcsfuse/volumes" not in pod()["metadata"]["annotations"]


EVERYTHING = {
    "cpu": 0.5,
    "memory": "1Gi",
    "shm": "1Gi",
    "volumes": {"/a": "pvc:a", "/b": "gcs:b", "/c": "host:/c"},
    "env_from": "secret:a",
    "image_pull_secrets": "a",
    "service_account": "a",
    "node_selector": {"a": 1},
    "tolerations": [{"operator": "Exists"}],
    "priority_class": "a",
    "labels": {"a": "a"},
    "annotations": {"a": "a"},
    "pod_template": TEMPLATE,
}


@pytest.mark.parametrize("kind", ["Job", "PyTorchJob"])
def test_the_real_schemas_accept_every_option(cluster, namespace, kind):
    extras = [
        {"network": "gke-tcpxo", "kueue_queue": "a", "topology": "rack"},
        {"network": "gke-rdma", "volcano_queue": "default"},
        {"network": "aws-efa"},
    ]
    for extra in extras:
        options = {"kind": kind, **EVERYTHING, **extra}
        for manifest in manifests(options, nodes=2, gpus_per_node=8, run_timeout=60, record={"avoid": ["a", "b"]}):
            assert cluster.validate(manifest, namespace)["metadata"]["uid"]


def test_each_preset_is_accepted_with_no_other_option(cluster, namespace):
    for preset in PRESETS:
        (job,) = manifests({"network": preset}, gpus_per_node=8)
        assert cluster.validate(job, namespace)["metadata"]["uid"]


def test_the_plan_says_what_the_agent_will_run():
    spec = {"args": ["a\nb: c"], "checkpoint_dir": "/out", "resume_args": ["--resume", "{checkpoint}"]}
    backend, record = draft(**spec)
    assert "# program: train.py 'a\n# program: b: c'\n# resume_args: --resume '{checkpoint}'\n" in backend.plan(record)
