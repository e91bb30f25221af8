"""Turns the facts about a Slurm job into a snapshot of its nodes."""

from __future__ import annotations

import re
from collections.abc import Sequence

from airflow_zernel.agent.protocol import ENDED, Status
from airflow_zernel.agent.serve.slurm.looking import JobFacts, NodeFacts, is_settled
from airflow_zernel.agent.serve.slurm.queue import Row
from airflow_zernel.agent.snapshot import Fault, Node, Presence, Snapshot

# Reasons for which Slurm keeps a job pending for ever. Of several partitions, it names only one's.
NEVER = re.compile(r"BadConstraints|DependencyNeverSatisfied|(QOS|Assoc)(Max\w*Per(Job|Node)\w*|Min\w+)")
NEVER_IN_THIS_PARTITION = re.compile(r"Partition(TimeLimit|NodeLimit|Config)")
REASONS = {
    "Priority": "other jobs are ahead of it",
    "Resources": "it is next, and the nodes that it needs are in use",
    "JobHeldUser": "someone has held it: see `scontrol release`",
    "JobHeldAdmin": "an administrator has held it",
    "PartitionTimeLimit": "it asks for more time than the partition allows",
    "PartitionNodeLimit": "it asks for a number of nodes that the partition does not allow",
}
# What Slurm prints to a job's output when it ends the job. It outlasts Slurm's own memory of that.
END_NOTICE = re.compile(r"\*\*\* JOB \d+ ON \S+ CANCELLED AT \S+ (?:DUE TO (PREEMPTION|TIME|NODE|JOB REQUEUE))?")
STATES_BY_NOTICE = {"PREEMPTION": "PREEMPTED", "JOB REQUEUE": "PREEMPTED", "TIME": "TIMEOUT", "NODE": "NODE_FAIL"}
SHARE_STATE_DIR = (
    "Check that the compute nodes see state_dir at the same path as the login host does. It is ~/.airflow-zernel by "
    "default, so if home folders are not shared, set the target's state_dir to a folder that is."
)
FOLDER_LOST = Fault("node_lost", "The job's folder is gone.", "Keep state_dir on a disk that nothing cleans up.")


def snapshot_of(facts: JobFacts | None, statuses: Sequence[Status | None], unread: Sequence[int] = ()) -> Snapshot:
    """`statuses` has the newest of each node, and `unread` the nodes whose last lines are yet to be reported."""
    if facts is None:
        return Snapshot(tuple(Node(index, "queued") for index in range(len(statuses))))
    job = _Job(facts, statuses)
    nodes = tuple(job.node(index, is_read=index not in unread) for index in range(len(statuses)))
    return Snapshot(nodes, job.waiting(), job.fault(), can_replace=True, job_id=job.id)


class _Job:
    def __init__(self, facts: JobFacts, statuses: Sequence[Status | None]) -> None:
        self._facts, self._statuses, self._end, self._marks = facts, statuses, facts["end"], facts["marks"]
        claim, submission = facts["claim"], facts["submission"]
        self._row = Row(*facts["row"]) if facts["row"] else None
        self._hosts = claim["hosts"] if claim else []
        self.id = (claim and claim["id"]) or (self._row and self._row.id) or (submission and submission["id"]) or None
        self._title = f"Slurm job {self.id}" if self.id else "The Slurm job"
        notice = END_NOTICE.search("\n".join(facts["output"]))
        self._state = (self._end and self._end["state"]) or (notice and STATES_BY_NOTICE.get(notice[1], "CANCELLED"))

    def node(self, index: int, *, is_read: bool) -> Node:
        status = self._statuses[index]
        if not self._hosts:
            is_running = bool(self._row and self._row.state in ("CONFIGURING", "RUNNING"))
            unclaimed: Presence = "up" if status else "starting" if is_running else "queued"
            return Node(index, "ended" if is_settled(self._facts) else unclaimed, status=status)
        host, own = self._hosts[index], self._facts["nodes"][index]
        # Why Slurm has signalled a node decides whether the job restarts, so that node's end waits for Slurm's word.
        if not (is_read and (self._end or (own["is_over"] and not own["was_signalled"]))):
            return Node(index, "up" if status else "starting", host, status=status)
        is_down = bool(self._end and host in self._end["down"] and not own["is_over"])
        fault = self._node_fault(host, own, status, is_down=is_down)
        return Node(index, "vanished" if is_down else "ended", host, status=status, fault=fault)

    def waiting(self) -> str | None:
        row, is_stopping = self._row, any(node["was_signalled"] or node["is_over"] for node in self._facts["nodes"])
        if is_settled(self._facts):
            return None
        if self._facts["outage"]:
            return self._facts["outage"] if is_stopping or not self._hosts else None
        if row and row.state == "SUSPENDED":
            return f"{self._title} is suspended."
        if self._hosts or not row or row.state != "PENDING" or row.reason == "None":
            return None
        start = f" Slurm expects it to start at {row.start.replace('T', ' ')}." if row.start[:1].isdigit() else ""
        return f"{self._title} is pending in {row.partition}: {_explained(row.reason)}.{start}"

    def fault(self) -> Fault | None:
        row, state = self._row, self._state
        is_ours = "forced" in self._marks or ("stop" in self._marks and not self._hosts)
        if state == "CANCELLED" and not is_ours:
            by = "someone, as with scancel" if self._hosts else "someone, or by Slurm because it could not be launched"
            return Fault("cancelled", f"{self._title} was cancelled by {by}.")
        if "time_limit" in self._marks or state == "TIMEOUT":
            return Fault("time_limit", f"{self._title} has reached its time limit.")
        if state == "PREEMPTED" or ("suspended" in self._marks and self._has_ending("peer_lost")):
            return Fault("preempted", f"{self._title} was preempted.")
        if state == "OUT_OF_MEMORY" and not self._has_ending("rank_failed"):
            return Fault("host_out_of_memory", f"{self._title} ran out of memory.", "Raise the target's memory=.")
        if self._end and not self._facts["submission"]:
            return FOLDER_LOST
        if self._end and not self._hosts and not is_ours:
            return self._never_began()
        if row and row.state == "PENDING" and not self._hosts and _is_for_ever(row):
            return self._can_never_run(row.reason)
        return None

    def _never_began(self) -> Fault:
        assert self._end
        if NEVER.fullmatch(self._end["reason"]) or self._state == "DEADLINE":
            return self._can_never_run(self._end["reason"])
        if self._state in ("NODE_FAIL", "BOOT_FAIL"):
            return Fault("node_lost", f"{self._title} ended as {self._state} before it began.")
        if not (self._state or self._facts["output"]):
            message = f"{self._title} has left the queue, and never began. Slurm no longer says why."
            return Fault("unknown", message, f"Someone may have cancelled it. If not: {SHARE_STATE_DIR}")
        message = "\n".join([f"{self._title} ended before it started our agent.", *self._facts["output"]])
        return Fault("unknown", message, SHARE_STATE_DIR)

    def _can_never_run(self, reason: str) -> Fault:
        advice = "Ask for less, or name another partition or qos. `scontrol show partition` has the limits."
        return Fault("unschedulable", f"{self._title} can never run: {_explained(reason)}.", advice)

    def _node_fault(self, host: str, own: NodeFacts, status: Status | None, *, is_down: bool) -> Fault | None:
        if status and status["state"] in ENDED:
            return None
        if is_down or (self._state == "NODE_FAIL" and not own["was_signalled"]):
            return Fault("node_lost", f"Slurm has given up the node {host}.", f"See `scontrol show node {host}`.")
        if own["was_signalled"] or {"stop", "forced"}.intersection(self._marks):
            return None
        errors = "\n".join(own["start_errors"] or self._facts["output"])
        if status:
            advice = "Look for the OOM killer in the node's logs, and check that state_dir is not full."
            return Fault(
                "node_lost" if own["is_over"] else "unknown", f"The agent was killed.\n{errors}".strip(), advice
            )
        if re.search(r"(error|fatal).*(pull|manifest|import docker|docker://)", errors, re.IGNORECASE):
            return Fault("image_pull", errors, "Check image=, and that the compute nodes may pull it.")
        advice = f"Check container_args and python=, if the job has a container. {SHARE_STATE_DIR}"
        return Fault("unknown", f"The node's agent did not start.\n{errors}".strip(), advice)

    def _has_ending(self, reason: str) -> bool:
        return any(status["ending"]["reason"] == reason for status in self._statuses if status and "ending" in status)


def _is_for_ever(row: Row) -> bool:
    return bool(NEVER.fullmatch(row.reason) or ("," not in row.partition and NEVER_IN_THIS_PARTITION.match(row.reason)))


def _explained(reason: str) -> str:
    return f"{reason} ({REASONS[reason]})" if reason in REASONS else reason
