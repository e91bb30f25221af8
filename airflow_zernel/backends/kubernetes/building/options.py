"""The arguments of `targets.kubernetes`, checked, with the connection's defaults filled in."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.building.merge import merge
from airflow_zernel.backends.kubernetes.building.template import read_template
from airflow_zernel.backends.kubernetes.building.volumes import parse_volume
from airflow_zernel.backends.kubernetes.names import DNS_NAME, LABEL_WORD, PREFIX
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.model import Model, Name, Seconds, Text, matching

# A task adds to the connection's defaults for these, entry by entry. For all others, its value replaces the default.
ADDED_TO_DEFAULTS = ("annotations", "extra_resources", "labels", "node_selector", "volumes")


def _short_for(expand: Callable[[Any], Any]) -> BeforeValidator:
    """Lets one word or number stand for the dict that `expand` makes of it."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else expand(value))


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _as_flag(value: Any) -> Any:
    """Kubernetes spells it 'true', and a selector for 'True' would match no node."""
    return str(value).lower() if isinstance(value, bool) else value


def _env_source(text: Any) -> Object:
    kind, _, name = str(text).partition(":")
    if kind not in ("secret", "configmap") or not name:
        raise ValueError("should be 'secret:NAME', 'configmap:NAME' or a dict as in a container's envFrom")
    return {"secretRef" if kind == "secret" else "configMapRef": {"name": name}}


def _not_ours(key: str) -> str:
    if key.startswith(PREFIX):
        raise ValueError(f"should not start with {PREFIX}, which the provider finds its objects by")
    return key


def _at_least_a_megabyte(quantity: str) -> str:
    if quantity.endswith("m") or (re.fullmatch(r"[\d.]+", quantity) and float(quantity) < 1e6):
        raise ValueError("should have a unit such as 'Mi' or 'Gi', since a bare number is bytes and 'm' is thousandths")
    return quantity


ObjectName = Annotated[Name, matching(DNS_NAME, "should be a Kubernetes name: lower-case letters, digits, '-' and '.'")]
Key = Annotated[str, matching(f"({DNS_NAME}/)?{LABEL_WORD}", "should be a key such as 'team' or 'example.com/team'")]
OwnKey = Annotated[Key, AfterValidator(_not_ours)]
Value = Annotated[Text, BeforeValidator(_as_flag)]
LabelValue = Annotated[Value, matching(f"({LABEL_WORD})?", "should be at most 63 letters, digits, '-', '_' and '.'")]
Quantity = Annotated[
    Text,
    matching(
        r"(?a)(\d+\.?\d*|\.\d+)([KMGTPE]i|[mkMGTPE]|[eE]\d+)?", "should be a quantity such as 4, '500m' or '64Gi'"
    ),
]
Size = Annotated[Quantity, AfterValidator(_at_least_a_megabyte)]
MountPath = Annotated[Name, matching(r"/(?!zernel(/|$)).+", "should be an absolute path in the pod, outside /zernel")]
AsList = BeforeValidator(_as_list)
Both = _short_for(lambda amount: {"request": amount, "limit": amount})


class Cpu(Model):
    request: Quantity | None = None
    limit: Quantity | None = None


class Memory(Model):
    request: Size | None = None
    limit: Size | None = None


class Topology(Model):
    """The node label whose value all of a job's nodes must, or had better, share."""

    required: Key | None = None
    preferred: Key | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Topology:
        if bool(self.required) == bool(self.preferred):
            raise ValueError("should be a node label, {'required': LABEL} or {'preferred': LABEL}")
        return self


class Network(Model):
    preset: Literal["gke-tcpxo", "gke-rdma", "aws-efa"]
    networks: list[ObjectName] | None = None  # the cluster's own names for its extra networks
    image: Name | None = None  # of the sidecar

    @model_validator(mode="after")
    def _check_use(self) -> Network:
        if self.image and self.preset != "gke-tcpxo":
            raise ValueError("should have no image, since only gke-tcpxo has a sidecar")
        if self.networks and self.preset == "aws-efa":
            raise ValueError("should have no networks: set vpc.amazonaws.com/efa in extra_resources")
        return self


Initializer = Annotated[Object, _short_for(lambda uri: {"storageUri": uri})]


class Runtime(Model):
    name: ObjectName
    dataset: Initializer | None = None
    model: Initializer | None = None


class Options(Model):
    type: Literal["kubernetes"] = "kubernetes"
    version: Literal[1] = 1  # only a resolved target has it
    conn_id: Name = "kubernetes_default"
    namespace: ObjectName = "default"
    kind: Name = "PyTorchJob"  # one of the backend's `KINDS`
    runtime: Annotated[Runtime, _short_for(lambda name: {"name": name})] | None = None
    python: Name = "python3"
    lost_after: Seconds = 120

    cpu: Annotated[Cpu, Both] | None = None
    memory: Annotated[Memory, Both] | None = None
    shm: Size | None = None
    gpu_resource: Key = "nvidia.com/gpu"
    extra_resources: dict[Key, Quantity] = Field(default_factory=dict)
    volumes: dict[MountPath, Annotated[Object, BeforeValidator(parse_volume)]] = Field(default_factory=dict)
    env_from: Annotated[list[Annotated[Object, _short_for(_env_source)]], AsList] = Field(default_factory=list)
    image_pull_secrets: Annotated[list[ObjectName], AsList] = Field(default_factory=list)
    service_account: ObjectName | None = None

    node_selector: dict[Key, LabelValue] = Field(default_factory=dict)
    tolerations: Annotated[list[Object], AsList] = Field(default_factory=list)
    priority_class: ObjectName | None = None
    kueue_queue: ObjectName | None = None
    volcano_queue: ObjectName | None = None
    topology: Annotated[Topology, _short_for(lambda label: {"required": label})] | None = None
    network: Annotated[Network, _short_for(lambda name: {"preset": name})] | None = None

    labels: dict[OwnKey, LabelValue] = Field(default_factory=dict)
    annotations: dict[OwnKey, Value] = Field(default_factory=dict)
    profile: ObjectName | None = None
    pod_template: Object = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_together(self) -> Options:
        if self.kind == "TrainJob" and not self.runtime:
            raise ValueError("runtime: kind='TrainJob' needs one, such as runtime='torch-distributed'.")
        if self.runtime and self.kind != "TrainJob":
            raise ValueError(f"runtime: only a TrainJob has one. Set kind='TrainJob', or drop it for a {self.kind}.")
        if self.kueue_queue and self.volcano_queue:
            raise ValueError("kueue_queue and volcano_queue: a job waits in one queue, so keep one.")
        if self.topology and not self.kueue_queue:
            raise ValueError("topology: Kueue does the placing, so set kueue_queue too.")
        return self

    def as_target(self) -> dict[str, Any]:
        """Defaults are spelt out, so that a running job keeps them through an upgrade."""
        return {key: value for key, value in self.model_dump(mode="json", exclude_none=True).items() if value}


def resolve(target: Mapping[str, Any], defaults: Mapping[str, Any], folder: Path) -> Options:
    """`folder` is where a relative `pod_template` file is."""
    if "version" in target:
        return Options.from_arguments(target)
    given = _prepared(target, folder)
    try:
        common = _prepared(defaults, folder)
        if unknown := sorted(common.keys() - (Options.model_fields.keys() - {"type", "version", "conn_id"})):
            raise BadSpec(f"{unknown[0]}: there is no such option.")
    except BadSpec as error:
        raise BadSpec(f"In the 'zernel' defaults of the Kubernetes connection, {error}") from None
    if given.get("kind", common.get("kind")) != "TrainJob":
        common.pop("runtime", None)
    merged = {**common, **given}
    for key in given.keys() & common.keys():
        if key == "pod_template":
            merged[key] = merge(common[key], given[key])
        elif key in ADDED_TO_DEFAULTS and isinstance(common[key], dict) and isinstance(given[key], dict):
            merged[key] = {**common[key], **given[key]}
    try:
        return Options.from_arguments(merged)
    except BadSpec as error:
        if inherited := sorted(key for key in common if re.search(rf"(?m)^{key}\b|and {key}:", str(error))):
            raise BadSpec(f"{error}\nThe connection's defaults set {', '.join(inherited)}.") from None
        raise


def _prepared(arguments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    prepared = {key: value for key, value in arguments.items() if value is not None}
    if "pod_template" in prepared:
        prepared["pod_template"] = read_template(prepared["pod_template"], folder)
    return prepared
