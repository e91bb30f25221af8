"""Say why a generation is ending, from what its nodes and their platform report."""

from __future__ import annotations

from airflow_zernel.agent.processes import describe
from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.spec import Cause

CAUSES: dict[str, Cause] = {
    "setup_failed": "user_error",
    "bad_spec": "bad_spec",
    "requested": "cancelled",
    "signalled": "preempted",
    "peer_lost": "node_lost",
    "join_timeout": "network",
    "timeout": "timeout",
    "stalled": "stalled",
    "diverged": "diverged",
}


def is_troubled(snapshot: Snapshot) -> bool:
    """Whether the generation can no longer succeed. A node that cannot be reached is no sign of that."""
    return snapshot.fault is not None or any(
        node.fault or node.presence in ("ended", "vanished") or node.state in ("stopping", "failed", "stopped")
        for node in snapshot.nodes
    )


def diagnose(record: Record, snapshot: Snapshot) -> Diagnosis:
    for fault, host in [(snapshot.fault, None), *((node.fault, node.host) for node in snapshot.nodes)]:
        if fault:
            return Diagnosis(cause=fault.cause, host=host, message=fault.message, advice=fault.advice)
    for node in snapshot.nodes:
        for exit_ in (node.status or {}).get("exits", []):
            if not exit_["told"]:
                message = "\n".join([f"It {describe(exit_['code'])}. Its last lines:", *exit_["tail"]])
                return Diagnosis(cause="user_error", rank=exit_["rank"], host=node.host, message=message)
    for status in snapshot.statuses:
        if ending := status.get("ending"):
            host = snapshot.nodes[ending["node"] if ending["peer"] is None else ending["peer"]].host
            message = "\n".join([ending["message"], *ending["tail"]])
            return Diagnosis(cause=CAUSES.get(ending["reason"], "unknown"), host=host, message=message)
    return Diagnosis(cause="unknown", message="A node ended without saying why.")
