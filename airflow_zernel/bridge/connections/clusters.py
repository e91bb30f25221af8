"""Turns an ordinary `kubernetes` connection into backends. The stock hook reads the credentials."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
from kubernetes import client, config
from urllib3.exceptions import ProxySchemeUnknown

from airflow_zernel.backends.kubernetes.api.credentials import ApiCredentials
from airflow_zernel.backends.kubernetes.api.proxies import kubeconfig_proxy
from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.backend import KubernetesBackend
from airflow_zernel.backends.kubernetes.training.building.arguments import resolve
from airflow_zernel.backends.kubernetes.training.building.options import TargetOptions
from airflow_zernel.bridge.connections.fetches import SharedFetch
from airflow_zernel.bridge.versions import conf
from airflow_zernel.core.blocking import run_blocking
from airflow_zernel.core.defaults import KUBERNETES_CONN_ID, NAMESPACE
from airflow_zernel.core.errors import BadSpec, Refused

T = TypeVar("T")


class Cluster(KubernetesHook):
    """The cluster of a `kubernetes` connection, which makes the backends of its namespaces."""

    def __init__(self, conn_id: str) -> None:
        super().__init__(conn_id=conn_id)

    @classmethod
    def get_connection(cls, conn_id: str) -> Any:
        from airflow_zernel.bridge.connections import default_cluster, secrets  # A DAG file may import this class.

        return default_cluster.connection() if conn_id == KUBERNETES_CONN_ID else secrets.connection("conn_id", conn_id)

    def backend(self, target: Mapping[str, Any], folder: str | os.PathLike[str] | None = None) -> KubernetesBackend:
        """Make a backend, without I/O to the cluster. A relative `pod_template` starts at `folder` or the DAGs'."""
        defaults = self.conn_extras.get("zernel") or {}
        if not isinstance(defaults, dict):
            raise BadSpec(f"In the extras of the connection {self.conn_id}, 'zernel' should be a JSON object.")
        defaults = {"namespace": self.get_namespace(), **defaults}
        where = Path(folder or conf.get("core", "dags_folder"))
        return KubernetesBackend(self.credentials(), resolve({**target, "conn_id": self.conn_id}, defaults, where))

    def credentials(self) -> ApiCredentials:
        """Fetch the connection now, so that using the result needs no further request to Airflow."""
        settings = json.dumps({**self.conn_extras, "zernel": None}, sort_keys=True, default=str)
        return ApiCredentials(hashlib.sha256(settings.encode()).hexdigest(), self._load_configuration)

    def run(self, namespace: str | None, action: Callable[[KubernetesBackend], Awaitable[T]]) -> T:
        """Do something with the backend of a namespace, from code that is not asynchronous."""
        backend = self.place(namespace)

        async def run() -> T:
            try:
                return await action(backend)
            finally:
                await backend.close()

        return run_blocking(run())

    def place(self, namespace: str | None = None, companions: Sequence[Object] = ()) -> KubernetesBackend:
        """Make a backend for jobs that exist already. It ignores the connection's defaults, except the namespace."""
        extras = self.conn_extras.get("zernel")
        own = extras.get("namespace") if isinstance(extras, dict) else None
        target = {"conn_id": self.conn_id, "namespace": str(namespace or own or self.get_namespace() or NAMESPACE)}
        return KubernetesBackend(self.credentials(), TargetOptions.from_stored(target), companions)

    def _load_configuration(self) -> Any:
        """Load into a new object, since every cluster in the process shares the library's default one."""
        configuration = client.Configuration()
        stock = KubernetesHook(conn_id=self.conn_id, client_configuration=configuration)
        stock.conn_extras = self.conn_extras
        field: Callable[[str], Any] = self._get_field
        path = field("kube_config_path")
        if path and not any(Path(each).expanduser().is_file() for each in path.split(os.pathsep)):
            raise Refused(
                f"The kubeconfig {path} of the connection {self.conn_id} does not exist on this machine. Put it on "
                "every worker and triggerer, or put its content in the connection's kube_config."
            )
        try:
            if field("in_cluster"):  # The stock hook loads this one into the default object only.
                config.load_incluster_config(configuration)
            # The client that it returns has the default object in older releases, whatever was loaded.
            with suppress(ImportError, ProxySchemeUnknown), stock.get_conn():  # It may not know the kind of proxy.
                pass
            configuration.verify_ssl &= str(field("disable_verify_ssl")).lower() != "true"
            named = kubeconfig_proxy(configuration.host, field("kube_config"), path, field("cluster_context"))
            configuration.proxy = named or configuration.proxy
            return configuration
        except Exception as error:
            # A parser's message would quote the kubeconfig, and so perhaps its token.
            why = (
                str(error)
                if isinstance(error, config.ConfigException | OSError) or "exclusive" in str(error)
                else "it is not valid"
            )
            raise Refused(f"The kubeconfig of the connection {self.conn_id} cannot be loaded: {why}") from None


@SharedFetch
def fetch_cluster(conn_id: str) -> Cluster:
    cluster = Cluster(conn_id)
    cluster.credentials()
    return cluster
