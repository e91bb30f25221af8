"""Manifests, with no cluster."""

from pathlib import Path

import yaml

from airflow_zernel import targets
from airflow_zernel.backends.kubernetes.api.credentials import ApiCredentials
from airflow_zernel.backends.kubernetes.backend import KubernetesBackend
from airflow_zernel.backends.kubernetes.training.building.arguments import resolve
from airflow_zernel.core.arguments import TrainArguments
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.record import Record

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def draft(options=None, *, defaults=None, folder=Path(), task=None, record=None, **spec):
    """A backend that can reach nothing, and a record for it."""
    resolved = resolve(targets.kubernetes(**{"kind": "Job", **(options or {})}), defaults or {}, folder)
    backend = KubernetesBackend(ApiCredentials("none", None), resolved)
    return backend, Record(
        task=Task(**{"deployment": "test", "dag_id": "dag", "task_id": "train", "run_id": "run", **(task or {})}),
        owner=Attempt(id="1", try_number=1, max_tries=0),
        spec=TrainArguments(**{"script": "train.py", "image": "ranker:1", **spec}).to_spec(),
        target=backend.target,
        created_at=0,
        phase_since=0,
        **(record or {}),
    )


def manifests(options=None, **arguments):
    backend, record = draft(options, **arguments)
    return list(yaml.safe_load_all(backend.plan(record)))


def pod(options=None, **arguments):
    return manifests(options, **arguments)[0]["spec"]["template"]


def main(template):
    return template["spec"]["containers"][0]


def mounted(template, path):
    """The fields of the volume at a path, and of its mount."""
    (mount,) = (each for each in main(template)["volumeMounts"] if each["mountPath"] == path)
    (volume,) = (each for each in template["spec"]["volumes"] if each["name"] == mount["name"])
    return {key: value for key, value in {**volume, **mount}.items() if key not in ("name", "mountPath")}


def env(container):
    return {each["name"]: each.get("value", each.get("valueFrom")) for each in container.get("env", [])}


def requiring(*keys):
    """Part of a pod's spec: its node must have one of these labels."""
    terms = [{"matchExpressions": [{"key": key, "operator": "Exists"}]} for key in keys]
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}


def required_keys(spec):
    """The labels of each term that a node may match."""
    terms = spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]
    return [[each["key"] for each in term.get("matchExpressions", [])] for term in terms]
