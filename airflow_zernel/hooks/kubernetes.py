"""The hook that manages the provider's jobs on the cluster of an ordinary `kubernetes` connection."""

from __future__ import annotations

from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook

from airflow_zernel.backends.kubernetes.backend import KubernetesBackend
from airflow_zernel.bridge.connections.clusters import Cluster
from airflow_zernel.core import defaults
from airflow_zernel.core.errors import ZernelError


class ZernelKubernetesHook(KubernetesHook):
    """The stock Kubernetes hook, which also knows the provider's jobs.

    :param conn_id: A `kubernetes` connection. The object `zernel` in its extras holds defaults for
        `targets.kubernetes`.
    """

    def __init__(self, conn_id: str = defaults.KUBERNETES_CONN_ID) -> None:
        super().__init__(conn_id=conn_id)
        self._cluster = Cluster(conn_id)

    def set_priority(self, job: str, priority_class: str, namespace: str | None = None) -> None:
        """Change the priority of a job that waits in a Kueue or Volcano queue.

        After a restart, the job has the task's own priority again.

        :param job: The `job` that a training task returned.
        :param priority_class: A WorkloadPriorityClass for Kueue, or a PriorityClass for Volcano.
        :param namespace: By default it is the connection's, or else `default`.
        """
        self._cluster.run(namespace, lambda backend: backend.set_priority(job, priority_class))

    def test_connection(self) -> tuple[bool, str]:
        """Return whether the cluster accepts the login, and a message."""
        try:
            return True, self._cluster.run(None, _log_in)
        except ZernelError as error:
            return False, str(error)


async def _log_in(backend: KubernetesBackend) -> str:
    await backend.records.read("airflow-zernel-connection-test")  # Unlike the version, this needs a login.
    version = await backend.client.call("GET", "/version")
    return f"Connected to Kubernetes {version['gitVersion']}, in the namespace {backend.namespace}."
