"""The rule that says what becomes of a job, given its record and what its backend sees."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from airflow_zernel.core import accounts
from airflow_zernel.core.diagnosis.causes import CAUSES
from airflow_zernel.core.diagnosis.rules import diagnose, shows_failure
from airflow_zernel.core.facts import Fault, Snapshot
from airflow_zernel.core.record import Diagnosis, Record, Restart, Stop

# How long agents get to pass a failure on over their link, before the backend is asked to stop them.
PEER_STOP_TIMEOUT = 10.0
# Covers a link's last heartbeat, and the killing that follows `stop_grace`.
FENCE_MARGIN = 10.0
# How late an agent may be with a limit of its own, before it counts as frozen.
AGENT_DELAY = 5.0
# Preemptions are free, so without this a job that never gets as far as a checkpoint would restart for ever.
MAX_RESTARTS_WITHOUT_PROGRESS = 5
EXECUTION_TIMEOUT = Diagnosis(
    cause="timeout",
    message="The task's execution_timeout has passed.",
    advice="Raise execution_timeout. It counts time in a queue too, which run_timeout does not.",
)


@dataclass(frozen=True)
class Decision:
    """What to store, and what to do next."""

    action: Literal["wait", "place", "restart", "finish"]  # all but `wait` are for a worker to carry on from
    record: Record  # to store first
    stop: bool = False  # have the backend stop the generation. Only after a success, or a stored reason.
    diagnosis: Diagnosis | None = None  # of a restart: the last word, where the record's `stop` had a first guess


def decide(record: Record, snapshot: Snapshot, now: float, stop_age: float = 0, silence: float = 0) -> Decision:
    """Say what to store and do next.

    `stop_age` is for how long the caller has seen `record.stop` as it stands, by its own clock. Whether a silent node
    must have stopped by now never rests on two clocks agreeing. `silence` is for how long its watch has had no news.
    """
    if record.verdict:
        return Decision("finish", record)
    if record.hosts is None:
        return _decide_unplaced(record, snapshot, now)
    record = accounts.advance(record, snapshot, now)
    if snapshot.says("succeeded"):  # any one node says so only for all of them
        return _decide_succeeded(record, snapshot, now, silence)
    if record.stop:
        return _decide_stopping(record, record.stop, snapshot, now, stop_age)
    if shows_failure(snapshot):
        return Decision("wait", record.replace(stop=Stop(diagnosis=diagnose(record, snapshot), at=now)))
    if overdue := _overdue(record, snapshot, now) or _missed_run_timeout(record, snapshot, silence):
        return Decision("wait", order_stop(record, overdue, now))
    return Decision("wait", record)


def conclude(record: Record, snapshot: Snapshot, now: float) -> Decision:
    """Say what follows a generation that has ended: the job's verdict, or a restart."""
    if snapshot.says("succeeded"):
        return Decision("finish", accounts.close(record, snapshot, now, None))
    diagnosis = record.failure or diagnose(record, snapshot)
    if record.failure or not _calls_for_restart(record, diagnosis):
        return Decision("finish", accounts.close(record, snapshot, now, diagnosis))
    restart = accounts.restart_after(record, snapshot, diagnosis, now)
    if objection := _objection(record, restart, snapshot):
        diagnosis = diagnosis.replace(message=f"{diagnosis.message}\nThe job was not restarted: {objection}.")
        return Decision("finish", accounts.close(record, snapshot, now, diagnosis))
    return Decision("restart", accounts.next_generation(record, snapshot, restart), diagnosis=diagnosis)


def start_timed_out(record: Record, waiting: str | None, obstacle: Fault | None = None) -> Diagnosis:
    advice = "See the log for what the nodes were doing, and raise start_timeout if they only need longer."
    why = obstacle or Fault("timeout", waiting or "", advice)
    message = f"The ranks had not started within start_timeout ({record.spec.start_timeout:g} s). {why.message}"
    return Diagnosis(cause=why.cause, message=message.strip(), advice=why.advice)


def order_stop(record: Record, reason: Diagnosis, now: float) -> Record:
    """The job is to end for good. If it is stopping already, its first reason stands."""
    if record.verdict:
        return record
    return record.replace(stop=(record.stop or Stop(diagnosis=reason, at=now)).replace(ordered=True))


def _decide_unplaced(record: Record, snapshot: Snapshot, now: float) -> Decision:
    reason = record.stop.diagnosis if record.stop else _overdue(record, snapshot, now)
    if reason:
        return Decision("finish", accounts.close(record, snapshot, now, reason))
    return Decision("place" if snapshot.has_room else "wait", record)


def _decide_succeeded(record: Record, snapshot: Snapshot, now: float, silence: float) -> Decision:
    """Wait for the nodes' last lines, but not for a node that hangs. A host keeps its output when it is stopped."""
    if silence > record.longest_stop or not any(node.presence == "up" for node in snapshot.nodes):
        return conclude(record, snapshot, now)
    return Decision("wait", record, stop=bool(record.hosts) and silence > PEER_STOP_TIMEOUT + record.spec.stop_grace)


def _decide_stopping(record: Record, stop: Stop, snapshot: Snapshot, now: float, stop_age: float) -> Decision:
    must_stop = _needs_backend_stop(record, stop, snapshot, stop_age)
    if _is_confirmed(record, stop, snapshot, stop_age):
        return replace(conclude(record, snapshot, now), stop=must_stop)
    if stop.dropped_at is None and any(node.presence == "ended" for node in snapshot.nodes):
        record = record.replace(stop=stop.replace(dropped_at=now))
    elif not (stop.ordered or record.started) and (overdue := _overdue(record, snapshot, now)):
        record = record.replace(stop=stop.replace(diagnosis=overdue, ordered=True))
    return Decision("wait", record, must_stop)


def _needs_backend_stop(record: Record, stop: Stop, snapshot: Snapshot, stop_age: float) -> bool:
    """Agents that are ending by themselves are left to it, so that their pods stay for whoever wants to look."""
    if stop.ordered or not record.started or snapshot.fault or stop.diagnosis.cause in ("preempted", "cancelled"):
        return True  # a controller might bring these back
    left = [node for node in snapshot.nodes if node.presence != "ended"]
    if any(node.presence != "up" for node in left):
        return True
    unaware = any(node.state in (None, "preparing", "running") for node in left)
    return bool(left) and stop_age > PEER_STOP_TIMEOUT + (0 if unaware else record.spec.stop_grace)


def _is_confirmed(record: Record, stop: Stop, snapshot: Snapshot, stop_age: float) -> bool:
    """Whether no rank can still be running.

    A node that cannot be asked stops by itself `lost_after` after it last heard from its peers, and takes up to
    `stop_grace` to do so. With no peer known to have ended, it is waited for, unless its pod is gone for good.
    """
    left = {node.presence for node in snapshot.nodes} - {"ended"}
    if not left:
        return True
    if not left <= {"unreachable", "vanished"}:
        return False
    has_ended_peer = any(node.presence == "ended" for node in snapshot.nodes)
    if stop.dropped_at is None and (has_ended_peer or left != {"vanished"}):
        return False
    # Word travels through node 0. If that is out of reach too, it may be cut from the others just before it would tell.
    silent = [node.index for node in snapshot.nodes if node.presence != "ended"]
    hops = 2 if 0 in silent and 1 < len(silent) < len(snapshot.nodes) else 1
    return stop_age >= hops * record.lost_after + record.spec.stop_grace + FENCE_MARGIN


def _calls_for_restart(record: Record, diagnosis: Diagnosis) -> bool:
    spec = record.spec
    return spec.may_restart and CAUSES[diagnosis.cause].remedy != "retry" and diagnosis.cause not in spec.no_retry_on


def _objection(record: Record, restart: Restart, snapshot: Snapshot) -> str | None:
    limit = record.spec.restart_limit
    if all(node.presence == "vanished" for node in snapshot.nodes):
        return "its pods were deleted, and we cannot confirm that their processes stopped"
    if restart.counted and sum(each.counted for each in record.restarts) >= limit:
        if record.spec.max_restarts is None and not limit:
            return "it has no checkpoint_dir, and so max_restarts is 0"
        return f"max_restarts ({limit}) is used up"
    recent = [*record.restarts[-MAX_RESTARTS_WITHOUT_PROGRESS:], restart]
    if len(recent) > MAX_RESTARTS_WITHOUT_PROGRESS and not any(each.advanced for each in recent):
        return f"{MAX_RESTARTS_WITHOUT_PROGRESS} restarts in a row have brought no progress"
    return None


def _overdue(record: Record, snapshot: Snapshot, now: float) -> Diagnosis | None:
    """The limits that agents cannot keep, since they may not be running yet."""
    spec, waited = record.spec, now - record.phase_since
    why = f" {snapshot.waiting}" if snapshot.waiting else ""
    if record.deadline and now >= record.deadline:
        return EXECUTION_TIMEOUT
    if record.phase == "queued" and waited >= spec.queue_timeout and snapshot.is_queued and not snapshot.has_room:
        return Diagnosis(
            cause="unschedulable",
            message=f"The job found no room within queue_timeout ({spec.queue_timeout:g} s).{why}",
            advice="Ask for less, free some capacity, or raise queue_timeout.",
        )
    if record.phase == "starting" and waited >= spec.start_timeout and snapshot.is_starting(spec.start_timeout):
        return start_timed_out(record, snapshot.waiting, snapshot.obstacle)
    if record.hosts and not record.started and waited >= spec.start_timeout + record.longest_stop:
        return start_timed_out(record, snapshot.waiting)  # its start failed, and its hosts do not confirm the stop
    return None


def _missed_run_timeout(record: Record, snapshot: Snapshot, silence: float) -> Diagnosis | None:
    """Agents keep this limit, unless they are frozen. A pod also has a deadline of the cluster's."""
    limit, ran = record.spec.run_timeout, record.ran + snapshot.longest("ran") + silence
    is_training = any(node.presence == "up" and node.state == "running" for node in snapshot.nodes)
    if not (limit and record.hosts and is_training and ran > limit + AGENT_DELAY):
        return None
    message = "The job has used up its run_timeout, and its agent did not respond."
    return Diagnosis(cause="timeout", message=message, advice=CAUSES["timeout"].advice)
