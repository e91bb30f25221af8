"""Read `pod_template`. Only its outline is checked here: the API server knows best which fields it has."""

from __future__ import annotations

import difflib
import json
from pathlib import Path
from typing import Any

from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.core import documents
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.text import read_text

MAX_BYTES = 128 * 1024  # The job's record holds it.
# What the template's main container is called until a kind gives it the name that its controller demands.
MAIN = "trainer"
MAIN_NAMES = (MAIN, "pytorch", "node", "base", "main")

TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
# The job names its own pods, and `kubectl get` adds the rest.
UNUSED_METADATA = (
    *("name", "generateName", "namespace", "uid", "resourceVersion", "generation", "creationTimestamp"),
    *("managedFields", "ownerReferences", "selfLink"),
)
LISTS = (
    "containers",
    "initContainers",
    "volumes",
    "volumeMounts",
    "env",
    "envFrom",
    "tolerations",
    "imagePullSecrets",
    "nodeSelectorTerms",
    "matchExpressions",
    "matchFields",
)
TEXTS = ("name", "mountPath")
MAPS = (
    "template",
    "metadata",
    "spec",
    "labels",
    "annotations",
    "nodeSelector",
    "resources",
    "requests",
    "limits",
    "affinity",
    "securityContext",
)
FREE_KEYS = ("labels", "annotations", "nodeSelector", "requests", "limits", "matchLabels", "volumeAttributes")


def read_template(given: Any, folder: Path) -> Object:
    """Return a pod's `metadata` and `spec`, from a dict, YAML text or a file, with the main container first."""
    if isinstance(given, str):
        given = _parse(given, folder)
    if not isinstance(given, dict):
        raise BadSpec(f"pod_template: should be a pod, as a dict, a V1Pod, YAML text or a file (got {given!r:.80}).")
    pod = _outline(_clean(given, "pod_template"))
    if len(json.dumps(pod)) > MAX_BYTES:
        raise BadSpec(f"pod_template: it is over {MAX_BYTES // 1024} KiB. Put data in a ConfigMap, or use files=.")
    if containers := pod["spec"].get("containers"):
        main = next((each for each in containers if each.get("name") in MAIN_NAMES), containers[0])
        others = [each for each in containers if each is not main]
        if any(each.get("name") in (None, *MAIN_NAMES) for each in others):
            raise BadSpec(f"pod_template: a sidecar needs a name, and none of {', '.join(MAIN_NAMES)}.")
        pod["spec"]["containers"] = [{**main, "name": MAIN}, *others]
    return pod


def _parse(given: str, folder: Path) -> Any:
    text, where = given, "pod_template"
    if not documents.is_text(given):
        path = folder / Path(given.strip()).expanduser()
        where = f"pod_template: {path}"
        text = read_text(path, where, max_bytes=documents.MAX_SIZE)
    found = documents.parse(text, where)
    if len(found) != 1:
        raise BadSpec(f"{where} should hold one pod, but holds {len(found)} YAML documents.")
    return found[0]


def _outline(given: Object) -> Object:
    kind = given.get("kind", "Pod")
    if kind == "PodTemplate":
        given = given.get("template", {})
    elif kind != "Pod":
        raise BadSpec(f"pod_template: should be a Pod or a PodTemplate, not a {kind}. Give only its pod's template.")
    if given and not given.keys() & set(TOP_FIELDS):
        given = {"spec": given}
    for field in given.keys() - set(TOP_FIELDS):
        close = difflib.get_close_matches(field, TOP_FIELDS, n=1)
        hint = f"Did you mean {close[0]}?" if close else "Does it belong under spec?"
        raise BadSpec(f"pod_template: a pod has no field {field!r}. {hint}")
    metadata = {key: value for key, value in given.get("metadata", {}).items() if key not in UNUSED_METADATA}
    return {"metadata": metadata, "spec": given.get("spec", {})}


def _clean(value: Any, where: str, field: str = "", parent: str = "") -> Any:
    """Return a copy without nulls, as Kubernetes reads it, with the shapes that merging relies on."""
    if parent not in FREE_KEYS:
        _check_shape(value, where, field)
    if isinstance(value, dict):
        items = ((str(key), item) for key, item in value.items() if item is not None)
        return {key: _clean(item, f"{where}.{key}", key, field) for key, item in items}
    if isinstance(value, list):
        return [_clean(item, f"{where}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, str | int | float):
        raise BadSpec(f"{where}: should be text or a number (got {value!r:.80}).")
    return str(value) if parent in ("requests", "limits") else value


def _check_shape(value: Any, where: str, field: str) -> None:
    if field in TEXTS and not isinstance(value, str):
        raise BadSpec(f"{where}: should be text, so put it in quotes (got {value!r:.80}).")
    if field in MAPS and not isinstance(value, dict):
        raise BadSpec(f"{where}: should be a mapping (got {value!r:.80}).")
    if field in LISTS and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise BadSpec(f"{where}: should be a list of mappings, each after a '- ' (got {value!r:.80}).")
