"""Undo what a cluster writes into an object, so that what `kubectl get` prints can be submitted again."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_zernel.backends.kubernetes import names
from airflow_zernel.backends.kubernetes.api.resources import Object, dig
from airflow_zernel.backends.kubernetes.manifests.kinds import JOB, find, kind_of

SERVER_FIELDS = (
    *("uid", "resourceVersion", "generation", "creationTimestamp", "managedFields", "selfLink"),
    *("deletionTimestamp", "deletionGracePeriodSeconds"),
)
# How the keys of such labels and annotations begin.
SERVER_KEYS = (
    names.PREFIX,
    "kubectl.kubernetes.io/last-applied-configuration",
    "pv.kubernetes.io/",
    "volume.kubernetes.io/selected-node",
)
ASSIGNED = {"Pod": ("nodeName",), "PersistentVolumeClaim": ("volumeName",), "Service": ("clusterIP", "clusterIPs")}
JOB_LABELS = [f"{group}{key}" for group in ("", "batch.kubernetes.io/") for key in ("controller-uid", "job-name")]


def as_written(item: Object) -> Object:
    """The object as it was before a cluster took it in, if one ever did. It is changed in place."""
    item.pop("status", None)
    metadata = item["metadata"] = item.get("metadata") or {}
    if metadata.get("uid") or metadata.get("resourceVersion"):
        _drop(metadata, ("ownerReferences", "finalizers"))
        spec = item.get("spec") or {}
        if spec.get("clusterIP") != "None":
            _drop(spec, ASSIGNED.get(item["kind"], ()))
    _drop(metadata, SERVER_FIELDS)
    for entries in filter(None, (metadata.get("labels"), metadata.get("annotations"))):
        _drop(entries, [key for key in entries if key.startswith(SERVER_KEYS)])
    if kind_of(item) is JOB and not dig(item, "spec", "manualSelector"):
        _drop_generated_selector(item)
    return item


def _drop_generated_selector(job: Object) -> None:
    _drop(job.get("spec") or {}, ["selector"])
    for path in ("metadata.labels", "spec.template.metadata.labels"):
        for labels, _ in find(job, path):
            _drop(labels, JOB_LABELS)


def _drop(mapping: Object, keys: Iterable[str]) -> None:
    for key in keys:
        mapping.pop(key, None)
