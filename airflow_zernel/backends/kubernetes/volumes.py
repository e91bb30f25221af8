"""The `volumes` option: a mount path, and what to mount there."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from typing import Any

from airflow_zernel.backends.kubernetes.resources import Object

GCS_DRIVER = "gcsfuse.csi.storage.gke.io"
MOUNT_FIELDS = ("subPath", "subPathExpr", "readOnly", "recursiveReadOnly", "mountPropagation")
SHORT_FORMS: dict[str, Callable[[str], Object]] = {
    "pvc": lambda name: {"persistentVolumeClaim": {"claimName": name}},
    "host": lambda path: {"hostPath": {"path": path}},
    "configmap": lambda name: {"configMap": {"name": name}},
    "secret": lambda name: {"secret": {"secretName": name}},
    "gcs": lambda bucket: {
        "csi": {"driver": GCS_DRIVER, "volumeAttributes": {"bucketName": bucket, "mountOptions": "implicit-dirs"}}
    },
}


def parse_volume(value: Any) -> Object:
    """Give the long form: the fields of a volume and of its mount, in one dict."""
    if isinstance(value, dict):
        if len(sources := sorted(value.keys() - {"name", *MOUNT_FIELDS})) != 1:
            raise ValueError(
                f"should have one source, such as persistentVolumeClaim, beside name, {', '.join(MOUNT_FIELDS)}, "
                f"but has {' and '.join(sources) or 'none'}"
            )
        return value
    kind, _, name = str(value).partition(":")
    if kind not in SHORT_FORMS or not name or (kind == "host") != name.startswith("/"):
        raise ValueError(
            "should be 'pvc:NAME', 'host:/PATH', 'configmap:NAME', 'secret:NAME', 'gcs:BUCKET', "
            "or a dict of a volume's and its mount's fields"
        )
    return SHORT_FORMS[kind](name)


def split_volume(path: str, fields: Object) -> tuple[Object, Object]:
    """The pod's volume and the container's mount."""
    source = {key: value for key, value in fields.items() if key not in MOUNT_FIELDS}
    # Two mounts of one claim must share a volume, or the kubelet waits for ever. Two scratch folders must not.
    identity = json.dumps([source, path if source.keys() & {"emptyDir", "ephemeral"} else ""], sort_keys=True)
    name = source.get("name") or f"zernel-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    mount = {key: value for key, value in fields.items() if key in MOUNT_FIELDS}
    return {"name": name, **source}, {"name": name, "mountPath": path, **mount}
