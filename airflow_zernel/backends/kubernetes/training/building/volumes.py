"""The `volumes` option: a mount path, and what to mount there."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

from airflow_zernel.backends.kubernetes.api.resources import CONTAINER_LISTS, Object, dig

GCS_DRIVER = "gcsfuse.csi.storage.gke.io"
CLAIM = "persistentVolumeClaim"
MOUNT_FIELDS = ("subPath", "subPathExpr", "readOnly", "recursiveReadOnly", "mountPropagation")
SHORT_FORMS: dict[str, Callable[[str], Object]] = {
    "pvc": lambda name: {CLAIM: {"claimName": name}},
    "host": lambda path: {"hostPath": {"path": path}},
    "configmap": lambda name: {"configMap": {"name": name}},
    "secret": lambda name: {"secret": {"secretName": name}},
    "gcs": lambda bucket: {
        "csi": {"driver": GCS_DRIVER, "volumeAttributes": {"bucketName": bucket, "mountOptions": "implicit-dirs"}}
    },
}


def parse_volume(value: Any) -> Object:
    """Return the long form: the fields of a volume and of its mount, in one dict."""
    if isinstance(value, dict):
        if len(sources := sorted(value.keys() - {"name", *MOUNT_FIELDS})) != 1:
            raise ValueError(
                f"should have one source, such as persistentVolumeClaim, beside name, {', '.join(MOUNT_FIELDS)}, "
                f"but has {' and '.join(sources) or 'none'}"
            )
        if not isinstance(value.get("name", ""), str):
            raise ValueError("should have text as its name")
        return value
    kind, _, name = str(value).partition(":")
    if kind not in SHORT_FORMS or not name or (kind == "host") != name.startswith("/"):
        raise ValueError(
            "should be 'pvc:NAME', 'host:/PATH', 'configmap:NAME', 'secret:NAME', 'gcs:BUCKET', "
            "or a dict of a volume's and its mount's fields"
        )
    return SHORT_FORMS[kind](name)


def split_volume(path: str, fields: Object) -> tuple[Object, Object]:
    """Return the pod's volume and the container's mount."""
    source = {key: value for key, value in fields.items() if key not in MOUNT_FIELDS}
    # Two mounts of one source share a volume, but two scratch folders must not.
    identity = json.dumps([source, path if source.keys() & {"emptyDir", "ephemeral"} else ""], sort_keys=True)
    name = source.get("name") or f"zernel-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    mount = {key: value for key, value in fields.items() if key in MOUNT_FIELDS}
    return {"name": name, **source}, {"name": name, "mountPath": path, **mount}


def share_claims(spec: Object) -> Object:
    """Return the pod's spec with one volume for each claim, since the kubelet waits for ever to mount a second one."""
    by_claim: dict[str, list[Object]] = {}
    for volume in spec["volumes"]:
        if "name" in volume and (claim := dig(volume, CLAIM, "claimName")):
            by_claim.setdefault(str(claim), []).append(volume)
    for duplicates in by_claim.values():
        if len(duplicates) > 1:
            spec = _join(spec, duplicates)
    return spec


def _join(spec: Object, duplicates: list[Object]) -> Object:
    """Keep one, writable if any is. What was read-only stays so by its mount."""
    kept = min(duplicates, key=lambda volume: bool(volume[CLAIM].get("readOnly")))
    changes = {
        volume["name"]: {"name": kept["name"], **({"readOnly": True} if volume[CLAIM].get("readOnly") else {})}
        for volume in duplicates
    }

    def remount(container: Object) -> Object:
        mounts = [{**mount, **changes.get(mount.get("name"), {})} for mount in container.get("volumeMounts", ())]
        return {**container, "volumeMounts": mounts} if mounts else container

    containers = {field: list(map(remount, spec[field])) for field in CONTAINER_LISTS if field in spec}
    return {
        **spec,
        **containers,
        "volumes": [each for each in spec["volumes"] if each is kept or each not in duplicates],
    }
