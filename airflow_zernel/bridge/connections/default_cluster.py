"""Fetches `kubernetes_default`. Where that is not defined, it means the cluster of this machine's own kubeconfig.

So a lookup that fails would lead to another cluster, and a retry would start a second job there. To tell the two cases
apart, a Variable notes that the connection has been seen. Variables that a task sets are in Airflow's own database.
"""

from __future__ import annotations

import contextlib

from airflow.sdk import BaseHook, Connection, Variable

from airflow_zernel.bridge.connections import lookups
from airflow_zernel.bridge.versions import AirflowNotFoundException
from airflow_zernel.core.defaults import KUBERNETES_CONN_ID
from airflow_zernel.core.errors import Unreachable

SEEN = "zernel_kubernetes_default_seen"
DESCRIPTION = f"Jobs have used the connection {KUBERNETES_CONN_ID}. Delete this if you delete or empty that."


def connection() -> Connection:
    try:
        found = BaseHook.get_connection(KUBERNETES_CONN_ID)
    except AirflowNotFoundException:
        lookups.confirm_no_connection(KUBERNETES_CONN_ID)
        found = Connection(conn_id=KUBERNETES_CONN_ID, conn_type="kubernetes")
    # A secrets backend's connection may hide the empty one that Airflow's database comes with.
    is_defined, was_seen = any(found.extra_dejson.values()), Variable.get(SEEN, default=None)
    if is_defined and not was_seen:
        with contextlib.suppress(Exception):  # Some deployments let no task write a Variable.
            Variable.set(SEEN, "true", DESCRIPTION)
    if was_seen and not is_defined:
        raise Unreachable(
            f"Airflow does not return the connection {KUBERNETES_CONN_ID!r} that earlier jobs used. A secrets backend "
            f"may be down. To use this machine's own cluster from now on, delete the Variable {SEEN}."
        )
    return found
