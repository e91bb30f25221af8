"""From the documents that a user gave to one job and the objects beside it. All of it is pure."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from airflow_zernel.backends.kubernetes import documents, names
from airflow_zernel.backends.kubernetes.manifests.kinds import JOB, KINDS, POD, Kind, find, kind_of
from airflow_zernel.backends.kubernetes.resources import Object, dig
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.spec import Companion, CustomKind, Manifest

HIDDEN = "***"
API_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]*/)?[a-z0-9]+")
# Some kinds take almost any name, but none takes one that would change the path of a request.
NAME = re.compile(r"(?!\.\.?$)[^/%?#\s]+")
GPU = re.compile(r".*/(gpu|mig-.*)")

# What a cluster writes into an object, and `kubectl get` prints with it.
SERVER_FIELDS = (
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
)
SERVER_KEYS = (names.PREFIX, "kubectl.kubernetes.io/last-applied-configuration", "pv.kubernetes.io/")
JOB_NAME_LABELS = ("job-name", "jobset-name", "app-name")
ASSIGNED = {"Pod": ("nodeName",), "PersistentVolumeClaim": ("volumeName",), "Service": ("clusterIP", "clusterIPs")}


@dataclass(frozen=True)
class Reading:
    manifest: Manifest
    companions: list[Object]  # whole, in the order of `manifest.companions`, and so never to be stored or shown
    namespace: str | None
    pods: int


def objects_in(given: Any, where: str) -> list[Object]:
    """`given` is YAML or JSON text, a dict, or a list of dicts."""
    text = given if isinstance(given, str) else _as_json(given, where)
    found = list(_flatten(documents.parse(text, where)))
    for number, item in enumerate(found, 1):
        _check_outline(item, f"{where}, document {number}" if len(found) > 1 else where)
    return [_as_written(item) for item in found]


def without_secrets(item: Object) -> Object:
    if item["kind"] != "Secret":
        return item
    return {key: value if key in ("apiVersion", "kind", "metadata", "type") else HIDDEN for key, value in item.items()}


def read(objects: list[Object], namespace: str | None, custom: CustomKind | None, keep_name: bool | None) -> Reading:
    """With a `namespace`, every object goes there, whatever its own says."""
    job, kind = _the_job(objects, custom)
    if kind is POD and dig(job, "spec", "restartPolicy") in (None, "Always"):
        raise BadSpec("manifest: this Pod would never end. Set its spec.restartPolicy to Never or OnFailure.")
    if keep_name and not job["metadata"].get("name"):
        raise BadSpec(f"keep_name: the {kind.name} has no metadata.name to keep.")
    others = [item for item in objects if item is not job]
    home = job["metadata"].get("namespace")
    groups = [group for path in (*kind.templates, *kind.sized) for group in find(job, path)]
    manifest = Manifest(
        job=job,
        companions=[_companion(item, home, is_moved=bool(namespace)) for item in others],
        custom_kind=custom,
        keeps_name=_needs_its_name(job, others) if keep_name is None else keep_name,
        gpus=sum(_gpus(group) * count for group, count in groups),
    )
    return Reading(manifest, others, namespace or home, max(sum(count for _, count in groups), 1))


def _as_json(given: Any, where: str) -> str:
    def plain(value: Any) -> str:
        if isinstance(value, os.PathLike):
            return str(os.fspath(value))
        raise ValueError(f"it holds a {type(value).__name__}")

    try:
        return json.dumps(given, default=plain, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise BadSpec(f"{where}: should be text, a file, or dicts, lists, text and numbers, but {error}.") from None


def _flatten(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, dict) and str(item.get("kind")).endswith("List") and isinstance(item.get("items"), list):
            item = item["items"]
        yield from _flatten(item) if isinstance(item, list) else [item]


def _check_outline(item: Any, where: str) -> None:
    if not isinstance(item, dict):
        got = "nothing" if item is None else f"a {type(item).__name__}"
        raise BadSpec(f"{where}: should be a Kubernetes object, with apiVersion and kind (got {got}).")
    if not (isinstance(item.get("kind"), str) and item["kind"]):
        raise BadSpec(f"{where}: it needs a kind, such as Job.")
    if not (isinstance(item.get("apiVersion"), str) and API_VERSION.fullmatch(item["apiVersion"])):
        raise BadSpec(f"{where}: the {item['kind']} needs an apiVersion, such as batch/v1.")
    for path in ("metadata", "metadata.labels", "metadata.annotations", "spec"):
        if not isinstance(dig(item, *path.split(".")), dict | None):
            raise BadSpec(f"{where}: the {path} of the {item['kind']} should be a mapping.")
    for field in ("name", "generateName", "namespace"):
        value = dig(item, "metadata", field)
        if value not in (None, "") and not (isinstance(value, str) and NAME.fullmatch(value)):
            raise BadSpec(f"{where}: metadata.{field} should be a Kubernetes name, as text (got {value!r:.80}).")


def _as_written(item: Object) -> Object:
    """The object as it was before a cluster took it in, if one ever did."""
    item.pop("status", None)
    metadata = item["metadata"] = item.get("metadata") or {}
    if metadata.get("uid") or metadata.get("resourceVersion"):
        for field in ("ownerReferences", "finalizers"):
            metadata.pop(field, None)
        spec = item.get("spec") or {}
        if spec.get("clusterIP") != "None":
            _drop(spec, ASSIGNED.get(item["kind"], ()))
    _drop(metadata, SERVER_FIELDS)
    for entries in filter(None, (metadata.get("labels"), metadata.get("annotations"))):
        _drop(entries, tuple(key for key in entries if key.startswith(SERVER_KEYS)))
    if kind_of(item) is JOB and not dig(item, "spec", "manualSelector"):
        _drop_generated_selector(item)
    return item


def _drop_generated_selector(job: Object) -> None:
    generated = tuple(f"{at}{key}" for at in ("", "batch.kubernetes.io/") for key in ("controller-uid", "job-name"))
    for spec, _ in find(job, "spec"):
        spec.pop("selector", None)
    for path in ("metadata.labels", "spec.template.metadata.labels"):
        for labels, _ in find(job, path):
            _drop(labels, generated)


def _drop(mapping: Object, keys: tuple[str, ...]) -> None:
    for key in keys:
        mapping.pop(key, None)


def _the_job(objects: list[Object], custom: CustomKind | None) -> tuple[Object, Kind]:
    jobs = [(item, kind) for item in objects if (kind := kind_of(item, custom))]
    if len(jobs) > 1:
        both = " and ".join(_title(job) for job, _ in jobs)
        raise BadSpec(f"manifest: it holds {len(jobs)} jobs, {both}. Give each a task of its own.")
    there = ", ".join(f"{_title(item)} ({item['apiVersion']})" for item in objects) or "nothing"
    if custom and not any(job["kind"] == custom.kind for job, _ in jobs):
        raise BadSpec(f"custom_kind: the manifest has no {custom.kind}. It holds {there}.")
    if not jobs:
        raise BadSpec(
            f"manifest: it holds no job, but {there}. The kinds of job are {', '.join(KINDS)}. "
            "For any other, say how to follow it with custom_kind=."
        )
    return jobs[0]


def _title(item: Object) -> str:
    return f"{item['kind']} {item['metadata'].get('name') or item['metadata'].get('generateName') or ''}".rstrip()


def _companion(item: Object, home: str | None, *, is_moved: bool) -> Companion:
    metadata = item["metadata"]
    name, namespace = metadata.get("name") or metadata.get("generateName"), metadata.get("namespace") or None
    if not name:
        raise BadSpec(f"manifest: the {item['kind']} needs a metadata.name.")
    return Companion(
        api_version=item["apiVersion"],
        kind=item["kind"],
        name=name,
        namespace=None if is_moved or namespace == home else namespace,
        is_prefix=not metadata.get("name"),
    )


def _needs_its_name(job: Object, others: list[Object]) -> bool:
    """Whether a selector, a variable or a pod's host name, such as NAME-worker-0, depends on the job's name."""
    name = job["metadata"].get("name")
    if not name:
        return False
    host = re.compile(rf"(?<![\w.-]){re.escape(name)}(-[a-z0-9]+)*-(\d+(?![\w-]|\.\d)|[$%{{])")
    return any(
        (text == name and (key == "value" or key.rpartition("/")[2] in JOB_NAME_LABELS))
        or (key not in ("image", "name", "claimName", "secretName") and host.search(text))
        for item in (job, *others)
        for key, text in _texts({**item, "metadata": None}, "")
    )


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from _texts(item, inner)


def _gpus(group: Object) -> int:
    limits = (
        each for path in ("spec.containers.*.resources.limits", "resourcesPerNode.limits") for each in find(group, path)
    )
    amounts = [amount for limit, _ in limits for key, amount in limit.items() if GPU.fullmatch(key)]
    return sum(int(amount) for amount in (*amounts, dig(group, "gpu", "quantity")) if str(amount).isdecimal())
