"""Keep a record's books: its phase, where the time went, and the totals of a generation that has ended."""

from __future__ import annotations

from typing import Any

from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.record import Diagnosis, Durations, Phase, Record, Restart, Verdict


def advance(record: Record, snapshot: Snapshot, now: float) -> Record:
    """Move the phase forward. The agents' own clocks date a change that nobody was watching."""
    if record.phase == "queued" and snapshot.is_placed:
        record = enter(record, "starting", now - snapshot.longest("age"))
    if record.phase == "starting" and (snapshot.says("running") or snapshot.longest("ran")):
        record = enter(record, "running", now - snapshot.longest("ran"))
    return record


def enter(record: Record, phase: Phase, at: float) -> Record:
    spent = max(at - record.phase_since, 0)
    seconds = record.seconds if record.phase == "running" else _add(record.seconds, record.phase, spent)
    return record.but(phase=phase, phase_since=record.phase_since + spent, seconds=seconds)


def next_generation(record: Record, snapshot: Snapshot, restart: Restart) -> Record:
    avoid = [restart.host] if restart.host and restart.counted and restart.host not in record.avoid else []
    return _settle(record, snapshot, restart.at).but(
        generation=record.generation + 1,
        hosts=None,
        started=False,
        phase="queued",
        phase_since=restart.at,
        stop=None,
        cursor={},
        restarts=[*record.restarts, restart],
        avoid=[*record.avoid, *avoid],
    )


def close(record: Record, snapshot: Snapshot, now: float, diagnosis: Diagnosis | None) -> Record:
    """Give the job its verdict. Where nodes differ, the lowest has the last word."""
    statuses = snapshot.statuses
    verdict = Verdict(
        at=now,
        diagnosis=diagnosis,
        result=_first(status.get("result") for status in statuses),
        metrics={name: value for status in reversed(statuses) for name, value in status.get("metrics", {}).items()},
        checkpoint=_first(status.get("checkpoint") for status in statuses),
    )
    return _settle(record, snapshot, now).but(verdict=verdict)


def _settle(record: Record, snapshot: Snapshot, now: float) -> Record:
    record, ran = enter(record, record.phase, now), snapshot.longest("ran")
    held = snapshot.longest("age") * record.spec.nodes * record.spec.gpus_per_node
    seconds = _add(record.seconds, "training", ran)
    return record.but(seconds=seconds, ran=record.ran + ran, gpu_hours=record.gpu_hours + held / 3600)


def _add(seconds: Durations, name: str, amount: float) -> Durations:
    return seconds.but(**{name: round(getattr(seconds, name) + amount, 3)})


def _first(values: Any) -> Any:
    return next((value for value in values if value is not None), None)
