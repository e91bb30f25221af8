"""TrainJobs, against the three real schemas that share one apiVersion."""

from dataclasses import replace

import pytest
import yaml

from airflow_zernel.backends.kubernetes.training.building.trainjob import TrainJobBuilder
from airflow_zernel.bridge.connections.clusters import Cluster
from airflow_zernel.core.errors import BadSpec, Unreachable
from tests.backends.kubernetes.crds import install_copy
from tests.backends.kubernetes.offline import draft, manifests, required_keys, requiring
from tests.support.logs import ListLog
from tests.support.namespaces import kinds, node_pod
from tests.support.upstream import upstream_file
from tests.support.waiting import wait_until

FILES = {"2.0": ".v2.0.1", "2.1": ".v2.1.0", "2.3": ""}
OPTIONS = {
    "cpu": 1,
    "volumes": {"/data": "pvc:data"},
    "node_selector": {"pool": "a"},
    "service_account": "trainer",
    "labels": {"team": "ranking"},
}


@pytest.fixture
def check(ns, monkeypatch):
    """Runs the checks that precede a submission, which end in a strict dry run. Gives the manifest and the warnings."""

    def check(version, options=None, **spec):
        group = f"zernel-trainer-{version.replace('.', '-')}.test"
        copy = install_copy(ns.cluster, f"trainjobs.trainer.kubeflow.org{FILES[version]}", group)
        monkeypatch.setattr(TrainJobBuilder, "resource", replace(TrainJobBuilder.resource, api_version=copy))
        _, record = draft({"kind": "TrainJob", "runtime": "stock", "namespace": ns.name, **(options or {})}, **spec)

        async def attempt(backend):
            warnings = ListLog()
            try:
                await backend.check(record, warnings)
            except Unreachable:  # A new CRD's schema is published a moment later.
                return None
            return yaml.safe_load(backend.plan(record)), "\n".join(warnings)

        return wait_until(lambda: Cluster(ns.cluster.conn_id).run(ns.name, attempt), "the schema")

    return check


@kinds("TrainJob")
@pytest.mark.parametrize(
    ("version", "field", "warned"),
    [
        ("2.0", "podSpecOverrides", ["opting out of Istio", "labels: ", "stop_grace", "own deadline"]),
        ("2.1", "podTemplateOverrides", ["stop_grace", "own deadline"]),
        ("2.3", "runtimePatches", []),
    ],
)
def test_the_served_schema_is_detected_and_lost_defaults_are_warned_of(check, version, field, warned):
    job, warnings = check(version, OPTIONS, nodes=2, gpus_per_node=1, run_timeout=60)

    assert "claimName: data" in yaml.dump(job["spec"][field])
    assert job["spec"]["runtimeRef"] == {"name": "stock", "kind": "TrainingRuntime"}
    assert job["spec"]["trainer"]["resourcesPerNode"]["limits"] == {"cpu": "1", "nvidia.com/gpu": "1"}
    assert job["metadata"]["labels"]["team"] == "ranking"
    assert [words for words in warned if words not in warnings] == []
    assert bool(warnings) == bool(warned)


@kinds("TrainJob")
def test_a_cluster_that_ignores_the_queue_label_gets_a_warning(check):
    _, warnings = check("2.3", {"kueue_queue": "gpus"})
    assert "WARNING: kueue_queue: This cluster does not queue a TrainJob" in warnings


@pytest.mark.long
@kinds("TrainJob")
def test_the_runtimes_placement_survives_a_patch_that_would_replace_it(check, ns):
    pool = {"key": "pool", "operator": "Exists"}
    ns.add_runtime("pooled", lambda spec: node_pod(spec).update(tolerations=[pool], **requiring("pool")))
    job, _ = check("2.1", {"runtime": "pooled", "pod_template": requiring("data")}, gpus_per_node=1)
    spec = job["spec"]["podTemplateOverrides"][0]["spec"]

    assert [each["key"] for each in spec["tolerations"]] == ["pool", "nvidia.com/gpu"]
    assert required_keys(spec) == [["pool", "data"]]


def test_under_kueue_the_grace_period_is_left_to_the_runtime():
    backend, record = draft({"kind": "TrainJob", "runtime": "stock", "kueue_queue": "gpus"})
    plan = backend.plan(record)

    assert "terminationGracePeriodSeconds: " not in plan
    assert "WARNING: stop_grace: a TrainJob of Trainer 2.3 under Kueue cannot set" in plan


@pytest.mark.long
@kinds("TrainJob")
def test_what_an_older_schema_cannot_express_is_refused_by_name(check, ns):
    with pytest.raises(BadSpec, match=r"image_pull_secrets: a TrainJob of Trainer 2\.0 cannot set imagePullSecrets"):
        check("2.0", {"image_pull_secrets": "registry"})
    with pytest.raises(BadSpec, match=r"volumes: a TrainJob of Trainer 2\.0 cannot set annotations"):
        check("2.0", {"volumes": {"/data": "gcs:corpus"}})
    with pytest.raises(BadSpec, match=r"stop_grace: .* gives them 30 s, not 120 s"):
        check("2.1", stop_grace=120)

    ns.add_runtime("brief", lambda spec: spec["template"]["spec"].update(ttlSecondsAfterFinished=5))
    with pytest.raises(BadSpec, match=r"Trainer 2\.1 trains a finished job again"):
        check("2.1", {"runtime": "brief"})


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"priority_class": "high"}, "priority_class: .* priorityClassName"),
        ({"env_from": "secret:keys"}, "env_from: .* envFrom"),
        ({"network": "gke-tcpxo"}, "network: .* a new container tcpxo-daemon"),
        ({"pod_template": {"hostNetwork": True}}, "pod_template: .* hostNetwork"),
    ],
)
def test_what_no_trainjob_can_express_is_refused_by_name(options, words):
    with pytest.raises(BadSpec, match=words):
        manifests({"kind": "TrainJob", "runtime": "stock", **options})


@pytest.mark.long
@kinds("TrainJob")
def test_a_runtime_must_exist_and_be_able_to_run_the_job(ns):
    mpi = yaml.safe_load(upstream_file("runtimes/deepspeed_distributed.yaml").read_text())
    ns.add_runtime("mpi", lambda spec: spec.update(mpi["spec"]))

    def refusal(**options):
        return ns.run(options=options).diagnosis["message"]

    assert "Those that exist: mpi, stock" in refusal(runtime="stok")
    assert "runtime: mpi does not train in a job and a container named 'node'" in refusal(runtime="mpi")
    assert "has no dataset initializer" in refusal(runtime={"name": "stock", "dataset": "s3://corpus"})
    assert "podGroupPolicy.volcano" in refusal(volcano_queue="default")
    unscheduled = ns.add_runtime("unscheduled", lambda spec: spec.update(podGroupPolicy={"volcano": {}}))
    assert "schedulerName: volcano" in refusal(volcano_queue="default", runtime=unscheduled)
    assert ns.list("TrainJob") == []
