"""The rules for the arguments of `targets.kubernetes`. `resolve` turns them into the stored `TargetOptions`."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator, model_validator

from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.common.names import DNS_NAME, LABEL_WORD, OBJECT_NAME, PREFIX
from airflow_zernel.backends.kubernetes.training.building.merge import merge
from airflow_zernel.backends.kubernetes.training.building.options import TargetOptions
from airflow_zernel.backends.kubernetes.training.building.template import read_template
from airflow_zernel.backends.kubernetes.training.building.volumes import parse_volume
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.model import Model, Name, Seconds, Text, matching

# A task adds to the connection's defaults for these, entry by entry. For all others, its value replaces the default.
ADDED_TO_DEFAULTS = ("annotations", "extra_resources", "labels", "node_selector", "volumes")
KEY = f"({DNS_NAME}/)?{LABEL_WORD}"


def _short_for(expand: Callable[[Any], Any]) -> BeforeValidator:
    """Let one word or number stand for the dict that `expand` makes of it."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else expand(value))


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _as_flag(value: Any) -> Any:
    """Write a bool as Kubernetes does, since a selector for 'True' would match no node."""
    return str(value).lower() if isinstance(value, bool) else value


def _env_source(text: Any) -> Object:
    kind, _, name = str(text).partition(":")
    if kind not in ("secret", "configmap") or not name:
        raise ValueError("should be 'secret:NAME', 'configmap:NAME' or a dict as in a container's envFrom")
    return {"secretRef" if kind == "secret" else "configMapRef": {"name": name}}


def _gpu_resource(value: Any) -> str | Literal[False]:
    word = str(value).lower()  # A template renders a bool as text.
    if word == "false":
        return False
    if word == "true" or not (isinstance(value, str) and re.fullmatch(KEY, value)):
        raise ValueError("should be a resource such as 'amd.com/gpu', or False to request none")
    return value


def _not_ours(key: str) -> str:
    if key.startswith(PREFIX):
        raise ValueError(f"should not start with {PREFIX}, which the provider uses to find its objects")
    return key


def _at_least_a_megabyte(quantity: str) -> str:
    if quantity.endswith("m") or (re.fullmatch(r"[\d.]+", quantity) and float(quantity) < 1e6):
        raise ValueError("should have a unit such as 'Mi' or 'Gi', since a bare number is bytes and 'm' is thousandths")
    return quantity


ObjectName = Annotated[Name, OBJECT_NAME]
Key = Annotated[str, matching(KEY, "should be a key such as 'team' or 'example.com/team'")]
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


class _Cpu(Model):
    request: Quantity | None = None
    limit: Quantity | None = None


class _Memory(Model):
    request: Size | None = None
    limit: Size | None = None


class _Topology(Model):
    required: Key | None = None
    preferred: Key | None = None

    @model_validator(mode="after")
    def _check_one(self) -> _Topology:
        if bool(self.required) == bool(self.preferred):
            raise ValueError("should be a node label, {'required': LABEL} or {'preferred': LABEL}")
        return self


class _Network(Model):
    preset: Literal["gke-tcpxo", "gke-rdma", "aws-efa"]
    networks: list[ObjectName] | None = None  # the cluster's own names for its extra networks
    image: Name | None = None  # of the sidecar

    @model_validator(mode="after")
    def _check_use(self) -> _Network:
        if self.image and self.preset != "gke-tcpxo":
            raise ValueError("should have no image, since only gke-tcpxo has a sidecar")
        if self.networks and self.preset == "aws-efa":
            raise ValueError("should have no networks: set vpc.amazonaws.com/efa in extra_resources")
        return self


Initializer = Annotated[Object, _short_for(lambda uri: {"storageUri": uri})]


class _Runtime(Model):
    name: ObjectName
    dataset: Initializer | None = None
    model: Initializer | None = None


class TargetArguments(Model):
    """What a user may give. Each rule is about one argument alone, and the defaults are in `TargetOptions`."""

    type: Literal["kubernetes"] | None = None
    conn_id: Name | None = None
    namespace: ObjectName | None = None
    kind: Name | None = None
    runtime: Annotated[_Runtime, _short_for(lambda name: {"name": name})] | None = None
    python: Name | None = None
    lost_after: Seconds | None = None

    cpu: Annotated[_Cpu, Both] | None = None
    memory: Annotated[_Memory, Both] | None = None
    shm: Size | None = None
    gpu_resource: Annotated[str | Literal[False], PlainValidator(_gpu_resource)] | None = None
    extra_resources: dict[Key, Quantity] | None = None
    volumes: dict[MountPath, Annotated[Object, BeforeValidator(parse_volume)]] | None = None
    env_from: Annotated[list[Annotated[Object, _short_for(_env_source)]], AsList] | None = None
    image_pull_secrets: Annotated[list[ObjectName], AsList] | None = None
    service_account: ObjectName | None = None

    node_selector: dict[Key, LabelValue] | None = None
    tolerations: Annotated[list[Object], AsList] | None = None
    priority_class: ObjectName | None = None
    kueue_queue: ObjectName | None = None
    volcano_queue: ObjectName | None = None
    topology: Annotated[_Topology, _short_for(lambda label: {"required": label})] | None = None
    network: Annotated[_Network, _short_for(lambda name: {"preset": name})] | None = None

    labels: dict[OwnKey, LabelValue] | None = None
    annotations: dict[OwnKey, Value] | None = None
    profile: ObjectName | None = None
    pod_template: Object | None = None


def resolve(target: Mapping[str, Any], defaults: Mapping[str, Any], folder: Path) -> TargetOptions:
    """Check a target and merge it over the connection's defaults. A stored target is taken as it is.

    `folder` is where a relative `pod_template` file is.
    """
    if "version" in target:
        return TargetOptions.from_stored(target)
    given = _prepared(target, folder)
    try:
        common = _prepared(defaults, folder)
        if unknown := sorted(common.keys() - (TargetArguments.model_fields.keys() - {"type", "conn_id"})):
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
        arguments = TargetArguments.from_arguments(merged)
    except BadSpec as error:
        raise _bad_spec(str(error), [key for key in common if not _is_valid(key, merged[key])]) from None
    options = TargetOptions.model_validate(arguments.model_dump(exclude_none=True))
    for keys, problem in _conflicts(options):
        raise _bad_spec(f"{' and '.join(keys)}: {problem}", [key for key in keys if key in common])
    return options


def _conflicts(options: TargetOptions) -> Iterator[tuple[list[str], str]]:
    """Yield the arguments that do not fit with the others, and why."""
    if options.kind == "TrainJob" and not options.runtime:
        yield ["runtime"], "kind='TrainJob' needs one, such as runtime='torch-distributed'."
    if options.runtime and options.kind != "TrainJob":
        yield ["runtime"], f"only a TrainJob has one. Set kind='TrainJob', or remove it for a {options.kind}."
    if options.kueue_queue and options.volcano_queue:
        yield ["kueue_queue", "volcano_queue"], "a job waits in one queue, so keep only one of them."
    if options.topology and not options.kueue_queue:
        yield ["topology"], "Kueue places the job by it, so set kueue_queue too."


def _is_valid(key: str, value: Any) -> bool:
    try:
        TargetArguments.from_arguments({key: value})
    except BadSpec:
        return False
    return True


def _bad_spec(message: str, inherited: list[str]) -> BadSpec:
    note = f"\nThe connection's defaults set {', '.join(sorted(inherited))}." if inherited else ""
    return BadSpec(message + note)


def _prepared(arguments: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    prepared = {key: value for key, value in arguments.items() if value is not None}
    if "pod_template" in prepared:
        prepared["pod_template"] = read_template(prepared["pod_template"], folder)
    return prepared
