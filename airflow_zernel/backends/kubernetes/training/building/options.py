"""A Kubernetes target in the form that records and triggers store.

These models have plain types and no input rules, which are in `arguments.py`. Their field names never change.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.common.names import OBJECT_NAME
from airflow_zernel.core import defaults
from airflow_zernel.core.model import Model

NVIDIA_GPU = "nvidia.com/gpu"


class Amount(Model):
    """How much CPU or memory each node asks for."""

    request: str | None = None
    limit: str | None = None


class Topology(Model):
    """The node label whose value all of a job's nodes must share, or should share."""

    required: str | None = None
    preferred: str | None = None


class Network(Model):
    """A cloud's fast GPU network."""

    preset: str
    networks: list[str] | None = None  # the cluster's own names for its extra networks
    image: str | None = None  # of the sidecar


class Runtime(Model):
    """A TrainJob's runtime, and the sources for its initializers."""

    name: str
    dataset: Object | None = None
    model: Object | None = None


class TargetOptions(Model):
    """The arguments of `targets.kubernetes` after validation, with the connection's and our own defaults filled in."""

    type: Literal["kubernetes"] = "kubernetes"
    version: Literal[1] = 1  # Only a stored target has it.
    conn_id: str = defaults.KUBERNETES_CONN_ID
    namespace: Annotated[str, OBJECT_NAME] = defaults.NAMESPACE  # a rule that stays: it is in each request's path
    kind: str = "PyTorchJob"  # one of `BUILDERS`
    runtime: Runtime | None = None
    python: str = defaults.PYTHON
    lost_after: float = defaults.LOST_AFTER

    cpu: Amount | None = None
    memory: Amount | None = None
    shm: str | None = None
    gpu_resource: str | Literal[False] = NVIDIA_GPU  # False: the pod gets its GPUs in another way
    extra_resources: dict[str, str] = Field(default_factory=dict)
    volumes: dict[str, Object] = Field(default_factory=dict)
    env_from: list[Object] = Field(default_factory=list)
    image_pull_secrets: list[str] = Field(default_factory=list)
    service_account: str | None = None

    node_selector: dict[str, str] = Field(default_factory=dict)
    tolerations: list[Object] = Field(default_factory=list)
    priority_class: str | None = None
    kueue_queue: str | None = None
    volcano_queue: str | None = None
    topology: Topology | None = None
    network: Network | None = None

    labels: dict[str, str] = Field(default_factory=dict)
    annotations: dict[str, str] = Field(default_factory=dict)
    profile: str | None = None
    pod_template: Object = Field(default_factory=dict)

    @classmethod
    def from_stored(cls, target: Mapping[str, Any]) -> TargetOptions:
        return cls.from_arguments(target)

    def as_target(self) -> dict[str, Any]:
        """Return the stored form. Defaults are written out, so that a running job keeps them through an upgrade."""
        stored = self.model_dump(mode="json", exclude_none=True)
        return {key: value for key, value in stored.items() if value or value is False}
