"""Manifests as people keep them. No cluster is involved."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml
from airflow.sdk import DAG

from airflow_zernel import ZernelManifestOperator
from airflow_zernel.backends.kubernetes.manifests.job import ManifestJob
from airflow_zernel.core import documents
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.log import NoLog
from airflow_zernel.core.record import Record

JOB = """\
apiVersion: batch/v1
kind: Job
metadata:
  name: mine
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: "trainer:1"
          args:
            - |
              echo é 🚀
              echo two
"""
PLAIN = yaml.safe_load(JOB)
SECRET = "apiVersion: v1\nkind: Secret\nmetadata: {name: s}\nstringData: {key: hunter2}\n---\n"
CUSTOM = {"kind": "Sweep", "succeeded": "status.phase=Done", "failed": "condition=Bad", "pods": "sweep={name}"}


@pytest.fixture
def operator(tmp_path):
    def rendered(manifest, **arguments):
        dag = DAG("reading")
        dag.fileloc = str(tmp_path / "dag.py")
        if isinstance(manifest, bytes):
            (tmp_path / "job.yaml").write_bytes(manifest)
            manifest = "job.yaml"
        task = ZernelManifestOperator(task_id="t", dag=dag, manifest=manifest, **arguments)
        task.render_template_fields({"ds": "2030-01-02"})
        return task

    return rendered


@pytest.fixture
def spec(operator):
    return lambda manifest, **arguments: operator(manifest, **arguments)._describe({}, Path(), NoLog())[0]


def job_of(spec, deadline=None):
    task = Task(deployment="d", dag_id="a_long_name_of_a_dag", task_id="a_long_name_of_a_task", run_id="r")
    owner = Attempt(id="1", try_number=1, max_tries=0)
    record = Record(task=task, owner=owner, spec=spec, target={}, created_at=0, phase_since=0, deadline=deadline)
    return ManifestJob(record, spec.manifest, "default")


def with_container(**fields):
    job = yaml.safe_load(JOB)
    job["spec"]["template"]["spec"]["containers"][0].update(fields)
    return job


FORMS = {
    "dict": PLAIN,
    "list": [PLAIN],
    "text": JOB,
    "file": JOB.encode(),
    "json": json.dumps(PLAIN),
    "json with tabs": json.dumps(PLAIN, indent="\t").encode(),
    "crlf": JOB.replace("\n", "\r\n").encode(),
    "byte-order mark": JOB.encode("utf-8-sig"),
    "byte-order mark in text": f"\ufeff{JOB}",
    "utf-16, as PowerShell writes": JOB.replace("\n", "\r\n").encode("utf-16"),
    "comments and empty documents": f"# a job\n---\n---\n{JOB}...\n---\n# the end\n",
    "tabs after values": JOB.replace("kind: Job", "kind:\tJob\t"),
    "indented": "\n" + "".join(f"    {line}\n" for line in JOB.splitlines()) + "    ",
    "anchors": JOB.replace("  name: mine", "  <<: [&a {name: mine}, &a {name: other}]"),
    "List": {"apiVersion": "v1", "kind": "List", "items": [PLAIN]},
    "status and server fields": {**PLAIN, "metadata": {"name": "mine", "uid": "1", "generation": 2}, "status": {}},
    "templated": JOB.replace("mine", "{{ 'mi' ~ 'ne' }}").encode(),
}


@pytest.mark.parametrize("given", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_job(spec, given):
    assert spec(given).manifest.job == PLAIN


def test_a_files_name_may_be_a_path_or_a_template(spec, tmp_path):
    (tmp_path / "2030-01-02.yaml").write_text(JOB)
    assert spec("{{ ds }}.yaml").manifest.job == spec(tmp_path / "2030-01-02.yaml").manifest.job == PLAIN


TEXTS = "2030-01-02 2030-01-02T03:04:05Z 12:30 1:2.5 = << 1.2.3 0x_ 0b _1 ._5 1e e3 1e400 1,000 yEs inf 0x1p3"
OTHERS = {
    "y": True,
    "On": True,
    "N": False,
    "~": None,
    "NULL": None,
    "0644": 420,
    "0o644": 420,
    "-0x1F": -31,
    "08": 8,
    "1_000": 1000,
    "2.0": 2,
    "1e3": 1000,
    "1e-4": 0.0001,
    "-.5": -0.5,
    "!!str 1": "1",
    "!!int '3'": 3,
    "{<<: {a: 2}, a: 1}": {"a": 1},
    "{a: 1, <<: {a: 2}}": {"a": 2},
    "{<<: [{a: 2}, {a: 3}]}": {"a": 2},
}
VALUES = {**{text: text for text in TEXTS.split()}, **OTHERS}


@pytest.mark.parametrize(("text", "value"), VALUES.items(), ids=list(VALUES))
def test_a_value_has_the_type_that_kubectl_gives_it(text, value):
    assert json.dumps(documents.parse(f"key: {text}", "it")) == json.dumps([{"key": value}])


@pytest.mark.long
def test_kubectl_reads_those_values_alike(cluster):
    text = "apiVersion: a.test/v1\nkind: A\nmetadata: {name: a}\nspec:\n" + "".join(f"- {each}\n" for each in VALUES)
    printed = cluster.kubectl("annotate", "--local", "-f", "-", "a=b", "-o", "json", input=text).stdout
    assert json.dumps(json.loads(printed)["spec"]) == json.dumps([*VALUES.values()])


def test_keys_are_text():
    assert documents.parse("{80: a, on: b}", "it") == [{"80": "a", "on": "b"}]


def bomb(item):
    return "a0: &a0 {x: x}\n" + "".join(f"a{n}: &a{n} {item(f'*a{n - 1}')}\n" for n in range(1, 60))


MISTAKES = {
    "broken": (JOB.replace("  name: mine", "  name: mine\n   oops: 1").encode(), r"job.yaml is not valid YAML: line 5"),
    "tab": (JOB.replace("  name: mine", "\tname: mine"), "Line 4 is indented with a tab"),
    "no-break space": (JOB.replace("apiVersion: ", "apiVersion:\xa0"), "Line 1 has a no-break space"),
    "fence": (f"```yaml\n{JOB}```", "Line 1 is a Markdown fence"),
    "comment in JSON": (f"// mine\n{json.dumps(PLAIN, indent=1)}", "Line 1 is a comment"),
    "control character": (JOB.replace("mine", "mi\x07ne"), "line 4"),
    "no ---": (JOB + JOB, "line 16.*'apiVersion' is given twice. Is a --- missing"),
    "tag": (JOB.replace("mine", "!!python/name:os.system x"), "line 4.*tags are not supported"),
    "no job": (SECRET, r"holds no job, but Secret s \(v1\).*custom_kind"),
    "two jobs": (f"{JOB}---\n{JOB.replace('mine', 'other')}", "2 jobs, Job mine and Job other"),
    "empty": (b"# nothing\n", "holds no job, but nothing"),
    "empty text": ("", "holds no job"),
    "none": (None, "got nothing"),
    "missing file": ("absent.yaml", "absent.yaml cannot be read: No such file"),
    "not unicode": (JOB.encode("latin-1", "ignore"), "Save it as UTF-8"),
    "too large": (JOB.encode() + b"#" * 2**20, "is over 1 MiB"),
    "large job": (with_container(args=["x" * 600_000]), "over 512 KiB"),
    "alias bomb": (bomb(lambda alias: f"[{alias}, {alias}]"), "with its aliases expanded"),
    "merge bomb": (bomb(lambda alias: f"{{<<: [{alias}, {alias}]}}"), "with its aliases expanded"),
    "alias of itself": ("a: &a [*a]", "alias inside its own anchor"),
    "deep": ("a: " + "[" * 500_000, "nest(ed over 100 deep|ing depth)"),
    "too deep to store": (with_container(args=json.loads("[" * 200 + "]" * 200)), "nested over 100 deep"),
    "a key twice in JSON": ('{"kind": "Job",\n "kind": "Pod"}', "line 2.*'kind' is given twice"),
    "half a surrogate pair": ('{"kind":\n "\\ud83d"}', "line 2.*invalid Unicode"),
    "no such user": ("~nobody-at-all/job.yaml", "cannot be read: No such file"),
    "no kind": ({"apiVersion": "v1"}, "needs a kind"),
    "no version": (f"{SECRET}kind: Job\n", "document 2: the Job needs an apiVersion"),
    "labels": ({**PLAIN, "metadata": {"labels": ["a"]}}, "metadata.labels of the Job should be a mapping"),
    "name": (SECRET.replace("name: s", "name: a/b") + JOB, "metadata.name should be a Kubernetes name"),
    "nameless": (SECRET.replace("name: s", "") + JOB, "the Secret needs a metadata.name"),
    "not plain": (with_container(args={"x"}), "it holds a set"),
    "endless pod": ({"apiVersion": "v1", "kind": "Pod", "spec": {}}, "restartPolicy"),
    "braces": (JOB.replace("echo two", "inspect -f '{{.Id}}'").encode(), "cannot be rendered: line 15.*raw"),
}


@pytest.mark.parametrize(("given", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_is_named(spec, given, message):
    with pytest.raises(BadSpec, match=f"^manifest.*{message}"):
        spec(given)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"custom_kind": CUSTOM}, "custom_kind: the manifest has no Sweep"),
        ({"custom_kind": {**CUSTOM, "pods": "app=x"}}, "custom_kind: pods: should be a label selector with {name}"),
        ({"custom_kind": {**CUSTOM, "failed": "Bad"}}, r"custom_kind: failed\[0\]: should be like"),
        ({"log_dir": "/logs"}, "log_dir: should be an object store's URL"),
        ({"cleanup": "later"}, "cleanup: should be 'always'"),
    ],
)
def test_a_wrong_argument_is_named(spec, arguments, message):
    with pytest.raises(BadSpec, match=message):
        spec(JOB, **arguments)


def exported_secret():
    metadata = {"name": "s", "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "hunter2"}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": {"key": "hunter2"}}


@pytest.mark.parametrize(
    "given",
    [SECRET + JOB, [exported_secret(), PLAIN], SECRET.replace("hunter2", "'hunter2") + JOB, SECRET + "{{ x.y }}"],
    ids=["text", "exported", "broken", "unrenderable"],
)
def test_the_rendered_field_never_shows_a_secret(operator, given):
    assert "hunter2" not in operator(given).manifest


def test_a_mapped_tasks_rendered_field_shows_no_secret_either():
    with DAG("mapped") as dag:
        mapped = ZernelManifestOperator.partial(task_id="t").expand(manifest=[JOB, SECRET + JOB])
    context = {"ti": SimpleNamespace(map_index=1), "run_id": "r", "dag": dag, "dag_run": SimpleNamespace(conf={})}
    mapped.render_template_fields(context)
    assert "stringData: '***'" in context["task"].manifest
    assert context["task"]._read().companions[0]["stringData"] == {"key": "hunter2"}


def test_a_manifest_that_was_never_rendered_is_read_all_the_same():
    assert ZernelManifestOperator(task_id="t", manifest=JOB)._read().manifest.job == PLAIN


def test_only_a_name_and_labels_are_added(spec):
    body = job_of(spec({**PLAIN, "metadata": {"generateName": "Night.Run-"}})).body(0)
    assert body.pop("metadata")["name"].startswith("night-run-")
    assert body["spec"]["template"].pop("metadata")["labels"]["airflow-zernel/generation"] == "1"
    assert body == {key: value for key, value in PLAIN.items() if key != "metadata"}


@pytest.mark.parametrize(("own", "submitted"), [(None, 130), (50, 50), (5000, 130)])
def test_the_earlier_deadline_stands(spec, own, submitted):
    job = job_of(spec({**PLAIN, "spec": {**PLAIN["spec"], "activeDeadlineSeconds": own}}), deadline=100)
    assert job.body(0)["spec"]["activeDeadlineSeconds"] == submitted


def of_kind(kind, *, ttl=None, **fields):
    """A job that is called `mine`, and whose pods have the role `worker` where its kind has roles."""
    template = with_container(**fields)["spec"]["template"]
    lifetime = {} if ttl is None else {"ttlSecondsAfterFinished": ttl}
    version, spec = {
        "Job": ("batch/v1", {"template": {"spec": {**template["spec"], "subdomain": "svc"}}, **lifetime}),
        "TFJob": ("kubeflow.org/v1", {"tfReplicaSpecs": {"Worker": {"template": template}}, "runPolicy": lifetime}),
        "JobSet": (
            "jobset.x-k8s.io/v1alpha2",
            {"replicatedJobs": [{"name": "worker", "template": {"spec": {"template": template}}}], **lifetime},
        ),
        "TrainJob": ("trainer.kubeflow.org/v1alpha1", {"trainer": fields}),
    }[kind]
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "mine"}, "spec": spec}


@pytest.mark.parametrize(
    ("kind", "text", "is_kept"),
    [
        ("JobSet", "--leader=mine-worker-0-0.mine:80", True),
        ("TFJob", "ping mine-worker-$i", True),
        ("TFJob", "f'mine-worker-{rank}'", True),
        ("TFJob", "$(TITLE)-worker-0:2222", True),
        ("TrainJob", "mine-node-0-0.mine", True),
        ("Job", "mine-0.svc", True),
        ("Job", "${TITLE}-0.${DOMAIN}", True),
        ("Job", "kubectl get pods -l job-name=mine", True),
        ("Job", "--model=mine-50 --data=mine-0.tar --out=mine-$RUN --job-name=mine", False),
        ("TFJob", "--model=mine-base-2 --shard=mine-{i} --project=$TITLE /data/mine", False),
        ("TFJob", "not-mine-worker-0 mine-worker-pool mine-ps-0", False),
    ],
)
def test_a_name_is_kept_only_if_the_manifest_depends_on_it(spec, kind, text, is_kept):
    job = of_kind(kind, args=[text], env=[{"name": "TITLE", "value": "mine"}])
    assert (job_of(spec(job)).name == "mine") == is_kept
    assert (job_of(spec(job, keep_name=not is_kept)).name == "mine") != is_kept


@pytest.mark.parametrize(
    ("fields", "is_kept"),
    [
        ({"selector": {"job-name": "mine"}}, True),
        ({"podSelector": {"matchLabels": {"batch.kubernetes.io/job-name": "mine"}}}, True),
        ({"selector": {"matchExpressions": [{"key": "job-name", "operator": "In", "values": ["mine"]}]}}, True),
        ({"targetRef": {"kind": "Job", "name": "mine"}}, True),
        ({"selector": {"app": "mine", "app-name": "mine"}}, False),
    ],
)
def test_an_object_that_selects_the_job_keeps_its_name(spec, fields, is_kept):
    other = {"apiVersion": "a.test/v1", "kind": "Other", "metadata": {"name": "mine"}, "spec": fields}
    assert (job_of(spec([PLAIN, other])).name == "mine") == is_kept


@pytest.mark.parametrize("kind", ["Job", "TFJob", "JobSet"])
@pytest.mark.parametrize("waits", [True, False])
def test_a_time_to_live_stands_only_if_nobody_waits_for_the_verdict(spec, kind, waits):
    body = job_of(spec(of_kind(kind, ttl=0), wait_for_completion=waits)).body(0)
    assert ("ttlSecondsAfterFinished" in str(body)) != waits


@pytest.mark.parametrize("resource", ["nvidia.com/gpu", "nvidia.com/mig-1g.10gb", "volcano.sh/vgpu"])
def test_pods_and_gpus_are_counted(spec, resource):
    job = with_container(resources={"limits": {resource: "4", "cpu": 8}})
    replicated = [{"replicas": 2, "template": {"spec": {**job["spec"], "parallelism": 3}}}]
    counted = spec({"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "spec": {"replicatedJobs": replicated}})
    assert (counted.nodes, counted.gpus) == (6, 24)


def test_the_namespace_argument_moves_every_object(operator):
    given = SECRET.replace("name: s", "name: s, namespace: b") + JOB.replace("name: mine", "namespace: a")
    own, moved = operator(given)._read(), operator(given, namespace="c")._read()
    assert (own.namespace, own.manifest.companions[0].namespace) == ("a", "b")
    assert (moved.namespace, moved.manifest.companions[0].namespace) == ("c", None)


def test_a_dag_file_loads_nothing_heavy_for_it():
    code = """
import sys, airflow_zernel.operators.base
before = set(sys.modules)
from airflow_zernel import ZernelManifestOperator
ZernelManifestOperator(task_id="t", manifest="job.yaml")
heavy = ("kubernetes", "aiohttp", "airflow_zernel.core.model")
print([name for name in set(sys.modules) - before if name.startswith(heavy)])
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.endswith("[]\n")
