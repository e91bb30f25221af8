"""Where a job runs. Each function returns a plain dict, so Jinja, `XComArg` and `.expand()` work in every argument.

An argument that is left out, or None, takes its default. Arguments are checked when the task runs, after rendering.
"""

from __future__ import annotations

import os
from typing import Any

__all__ = ["kubernetes", "local", "ssh"]


def local(*, python: Any = None, state_dir: Any = None) -> dict[str, Any]:
    """Train on the Airflow worker's own machine, by default with Airflow's own Python."""
    return _target("local", locals())


def ssh(
    conn_id: Any = "ssh_default",
    *,
    hosts: Any = None,
    hostfile: Any = None,
    known_hosts: Any = None,
    jump_conn_id: Any = None,
    python: Any = None,
    state_dir: Any = None,
    container: Any = None,
    container_args: Any = None,
    gpus: Any = None,
    interface: Any = None,
    master_port: Any = None,
    lost_after: Any = None,
) -> dict[str, Any]:
    """Train on a pool of SSH hosts, with the login and keys of an ordinary `ssh` connection."""
    return _target("ssh", locals())


def kubernetes(
    conn_id: Any = "kubernetes_default",
    *,
    namespace: Any = None,
    kind: Any = None,
    runtime: Any = None,
    python: Any = None,
    cpu: Any = None,
    memory: Any = None,
    shm: Any = None,
    gpu_resource: Any = None,
    extra_resources: Any = None,
    volumes: Any = None,
    env_from: Any = None,
    image_pull_secrets: Any = None,
    service_account: Any = None,
    node_selector: Any = None,
    tolerations: Any = None,
    priority_class: Any = None,
    kueue_queue: Any = None,
    volcano_queue: Any = None,
    topology: Any = None,
    network: Any = None,
    profile: Any = None,
    labels: Any = None,
    annotations: Any = None,
    lost_after: Any = None,
    pod_template: Any = None,
) -> dict[str, Any]:
    """Train on the cluster of an ordinary `kubernetes` connection, by default as a PyTorchJob."""
    return _target("kubernetes", locals())


def _target(type_: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"type": type_, **{name: _plain(value) for name, value in arguments.items() if value is not None}}


def _plain(value: Any) -> Any:
    """Turn paths and the Kubernetes client's models into the text and dicts that Airflow can render and store."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if type(value).__module__.startswith("kubernetes."):
        from kubernetes.client import ApiClient

        return ApiClient().sanitize_for_serialization(value)
    return value
