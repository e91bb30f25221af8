"""Undo what a cluster writes into an object, so that what `kubectl get` prints can be submitted again."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_zernel.backends.kubernetes.api.resources import Object, dig
from airflow_zernel.backends.kubernetes.common import names
from airflow_zernel.backends.kubernetes.manifests.kinds import JOB, mappings_at, rules_for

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
    """Return the object without the fields that a cluster has added. It is changed in place."""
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
    if rules_for(item) is JOB and not dig(item, "spec", "manualSelector"):
        _drop_generated_selector(item)
    return item


def _drop_generated_selector(job: Object) -> None:
    _drop(job.get("spec") or {}, ["selector"])
    for path in ("metadata.labels", "spec.template.metadata.labels"):
        for labels, _ in mappings_at(job, path):
            _drop(labels, JOB_LABELS)


def _drop(mapping: Object, keys: Iterable[str]) -> None:
    for key in keys:
        mapping.pop(key, None)
