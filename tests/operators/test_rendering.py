"""What is a template, and what is data."""

from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, task

from airflow_zernel import ZernelManifestOperator, ZernelTrainOperator, targets
from airflow_zernel.core.errors import BadSpec
from tests.backends.kubernetes import offline

DS = "2030-01-02"
POD = "containers:\n- name: main\n  env:\n  - {name: DAY, value: '%s'}\n"


def first_task(expand, returned):
    """The first task of an expansion, rendered, where the upstream task has returned `[returned]`."""
    with DAG("sweep") as dag:
        mapped = expand(task(lambda: 0, task_id="configs")())
    mapped = getattr(mapped, "operator", mapped)
    ti = SimpleNamespace(map_index=0, xcom_pull=lambda *_, **__: [returned], _upstream_map_indexes={}, task=mapped)
    context = {"ti": ti, "dag": dag, "dag_run": SimpleNamespace(conf={}), "ds": DS}
    mapped.render_template_fields(context)
    return context["task"]


@pytest.mark.parametrize("how", ["expand", "expand_kwargs"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("files", {"prompt.txt": "Today is {{ ds }}.", "chat.jinja": "{% for m in messages %}"}),
        ("setup", "echo {{ ds }}\n"),
        ("command", "echo {{ ds }}"),
        ("args", ["{{ ds }}\n"]),
        ("env", {"A": "{{ ds }}"}),
    ],
)
def test_data_from_an_upstream_task_is_not_rendered(how, name, value):
    def expand(upstream):
        partial = ZernelTrainOperator.partial(task_id="train", target={}, checkpoint_dir="/{{ ds }}")
        return partial.expand(**{name: upstream}) if how == "expand" else partial.expand_kwargs(upstream)

    train = first_task(expand, value if how == "expand" else {name: value})
    assert (getattr(train, name), train.checkpoint_dir) == (value, f"/{DS}")


@pytest.mark.parametrize("how", ["expand", "expand_kwargs"])
def test_nor_are_a_functions_arguments(how):
    @task.zernel_train(target={})
    def train(prompt, day):
        pass

    def expand(upstream):
        partial = train.partial(day="{{ ds }}")
        return partial.expand(prompt=upstream) if how == "expand" else partial.expand_kwargs(upstream)

    given = "{{ ds }}\n" if how == "expand" else {"prompt": "{{ ds }}\n"}
    assert first_task(expand, given).op_kwargs == {"prompt": "{{ ds }}\n", "day": DS}


def test_nor_is_a_manifest():
    text = "apiVersion: batch/v1\nkind: Job\nmetadata: {name: a, annotations: {day: '{{ ds }}'}}\n"
    job = first_task(lambda upstream: ZernelManifestOperator.partial(task_id="job").expand(manifest=upstream), text)
    assert "{{ ds }}" in job.manifest


def test_what_the_dag_file_expands_over_is_rendered():
    partial = lambda: ZernelTrainOperator.partial(task_id="train", target={})  # noqa: E731
    assert first_task(lambda _: partial().expand(files=[{"a": "{{ ds }}"}]), None).files == {"a": DS}
    assert first_task(lambda _: partial().expand_kwargs([{"setup": "{{ ds }}\n"}]), None).setup == f"{DS}\n"


def day_in_pod(folder, text, **dag_arguments):
    (folder / f"{DS}.yaml").write_text(text)
    with DAG("daily", **dag_arguments) as dag:
        target = targets.kubernetes(pod_template="{{ ds }}.yaml")
        train = ZernelTrainOperator(task_id="train", command="true", target=target)
    dag.fileloc = str(folder / "dag.py")
    train.render_template_fields({"ds": DS})
    pod = offline.pod({"pod_template": train.target["pod_template"]}, folder=folder)
    return offline.env(offline.main(pod))["DAY"]


@pytest.mark.parametrize("is_native", [False, True])
def test_a_pod_template_file_is_rendered(tmp_path, is_native):
    assert day_in_pod(tmp_path, POD % "{{ ds }}", render_template_as_native_obj=is_native) == DS


@pytest.mark.parametrize("value", ['{{- with secret "db" -}}{{ .Data.key }}{{- end }}', "{{ pod_name }}", "${#x}"])
def test_one_that_is_not_jinja_for_this_task_passes_as_typed(tmp_path, value):
    assert day_in_pod(tmp_path, POD % value) == value


def test_an_error_in_a_rendered_file_has_its_own_line(tmp_path):
    with pytest.raises(BadSpec, match="line 5"):
        day_in_pod(tmp_path, POD % "{{ ds }}" + "\tvolumes: []\n")
