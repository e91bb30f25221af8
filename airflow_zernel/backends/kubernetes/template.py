"""Read `pod_template`. Only its outline is checked here: the API server knows best which fields it has."""

from __future__ import annotations

import difflib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from airflow_zernel.backends.kubernetes.resources import Object
from airflow_zernel.core.errors import BadSpec

MAX_BYTES = 256 * 1024
MAX_VALUES = 20_000
# What the template's main container is called until a kind gives it the name that its controller demands.
MAIN = "trainer"
MAIN_NAMES = (MAIN, "pytorch", "node", "base", "main")

TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
# The job names its own pods, and `kubectl get` adds the rest.
UNUSED_METADATA = (
    *("name", "generateName", "namespace", "uid", "resourceVersion", "generation", "creationTimestamp"),
    *("managedFields", "ownerReferences", "selfLink"),
)
LISTS = ("containers", "initContainers", "volumes", "volumeMounts", "env", "envFrom", "tolerations", "imagePullSecrets")
LISTS += ("nodeSelectorTerms",)
MAPS = ("metadata", "spec", "labels", "annotations", "nodeSelector", "resources", "requests", "limits", "affinity")
MAPS += ("securityContext",)
FREE_KEYS = ("labels", "annotations", "nodeSelector", "requests", "limits", "matchLabels", "volumeAttributes")


def read_template(given: Any, folder: Path) -> Object:
    """A pod's `metadata` and `spec`, from a dict, YAML text or a file, with the main container first."""
    if isinstance(given, str):
        is_text = "\n" in given or ": " in given or given.lstrip().startswith("{")
        given = _parse(given, "pod_template") if is_text else _read(folder / Path(given).expanduser())
    if not isinstance(given, dict):
        raise BadSpec(f"pod_template: should be a pod, as a dict, a V1Pod, YAML text or a file (got {given!r:.80}).")
    pod = _outline(_Cleaner().clean(given, "pod_template", ""))
    if containers := pod["spec"].get("containers"):
        main = next((each for each in containers if each.get("name") in MAIN_NAMES), containers[0])
        others = [each for each in containers if each is not main]
        if any(each.get("name") in (None, *MAIN_NAMES) for each in others):
            raise BadSpec(f"pod_template: a sidecar needs a name, and none of {', '.join(MAIN_NAMES)}.")
        pod["spec"]["containers"] = [{**main, "name": MAIN}, *others]
    return pod


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_BYTES + 1), f"pod_template: {path}")
    except OSError as error:
        raise BadSpec(f"pod_template: {path} cannot be read: {error.strerror}.") from None


def _parse(content: str | bytes, where: str) -> Any:
    if len(content) > MAX_BYTES:
        raise BadSpec(f"{where} is over {MAX_BYTES // 1024} KiB, which is too large for a pod.")
    try:
        documents = [each for each in yaml.load_all(content, _Loader) if each is not None]
    except (yaml.YAMLError, RecursionError) as error:
        raise BadSpec(f"{where} is not valid YAML: {error}") from None
    if len(documents) != 1:
        raise BadSpec(f"{where} should hold one pod, but holds {len(documents)} YAML documents.")
    return documents[0]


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


class _Cleaner:
    """Copies a template without its nulls, as Kubernetes reads it, and checks the shapes that merging relies on."""

    def __init__(self) -> None:
        self._left = MAX_VALUES  # Aliases can make a small file expand without bound.

    def clean(self, value: Any, where: str, field: str, parent: str = "") -> Any:
        self._left -= 1
        if self._left < 0 or where.count(".") + where.count("[") > 40:
            raise BadSpec("pod_template: with its aliases expanded, it is too large for a pod.")
        if parent not in FREE_KEYS:
            self._check_shape(value, where, field)
        if isinstance(value, dict):
            items = ((str(key), item) for key, item in value.items() if item is not None)
            return {key: self.clean(item, f"{where}.{key}", key, field) for key, item in items}
        if isinstance(value, list):
            return [self.clean(item, f"{where}[{index}]", "") for index, item in enumerate(value)]
        if not isinstance(value, str | int | float):
            raise BadSpec(f"{where}: should be text or a number (got {value!r:.80}).")
        return str(value) if parent in ("requests", "limits") else value

    @staticmethod
    def _check_shape(value: Any, where: str, field: str) -> None:
        if field in MAPS and not isinstance(value, dict):
            raise BadSpec(f"{where}: should be a mapping (got {value!r:.80}).")
        if field in LISTS and not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
            raise BadSpec(f"{where}: should be a list of mappings, each after a '- ' (got {value!r:.80}).")


class _Loader(yaml.SafeLoader):
    """Keeps as text what `kubectl` does, and refuses a key that is given twice, as it does."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> Any:
        if ":" in node.value:  # YAML 1.1 would read 12:30 as a number in base 60.
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


for _tag in ("timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)
for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)
