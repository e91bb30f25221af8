"""The trigger of a deferred `ZernelPodPhaseSensor`."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Any

from airflow_zernel.bridge.connections import fetches
from airflow_zernel.core.backoff import retry_until_reachable
from airflow_zernel.core.errors import BadSpec, Refused, Unreachable, known_to_exist
from airflow_zernel.triggers.base import LOOKUP_TIMEOUT, OnceTrigger

if TYPE_CHECKING:
    from airflow_zernel.backends.kubernetes.backend import KubernetesBackend


class ZernelPodPhaseTrigger(OnceTrigger):
    """Fires when the pods have reached one of the phases, or no longer can."""

    def __init__(self, question: dict[str, Any], conn_id: str, namespace: str | None, version: int = 1) -> None:
        super().__init__()
        self.question, self.conn_id, self.namespace, self.version = question, conn_id, namespace, version

    def serialize(self) -> tuple[str, dict[str, Any]]:
        keywords = {
            "question": self.question,
            "conn_id": self.conn_id,
            "namespace": self.namespace,
            "version": self.version,
        }
        return "airflow_zernel.triggers.pod_phase.ZernelPodPhaseTrigger", keywords

    async def _wait_for_event(self) -> dict[str, Any]:
        try:
            event = await self._wait()
        except BadSpec as error:
            event = {"state": "impossible", "message": str(error), "pods": {}}
        except (Refused, Unreachable) as error:
            event = {"error": f"The triggerer on {socket.gethostname()} cannot watch the pods: {error}"}
        return event

    async def _wait(self) -> dict[str, Any]:
        backend = await retry_until_reachable(lambda: fetches.in_turn(self._backend), self.log, LOOKUP_TIMEOUT)
        from airflow_zernel.backends.kubernetes import pod_phases

        try:
            answer = await pod_phases.wait(backend, pod_phases.PodCondition(**self.question), self.log)
        finally:
            await backend.close()
        return answer._asdict()

    def _backend(self, asked_at: float) -> KubernetesBackend:
        """This blocks: the client library takes seconds to import."""
        from airflow_zernel.bridge.connections.clusters import fetch_cluster

        with known_to_exist():
            return fetch_cluster(self.conn_id, asked_at=asked_at).place(self.namespace)
