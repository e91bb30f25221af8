"""Turns a record into what a task returns, raises or puts in its asset events."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset
from airflow.sdk.definitions.asset import AssetRef

from airflow_zernel import exceptions
from airflow_zernel.bridge.versions import AirflowFailException
from airflow_zernel.core.diagnosis.causes import CAUSES
from airflow_zernel.core.record import Diagnosis, Record

if TYPE_CHECKING:
    from airflow.sdk import BaseOperator, Context

EXCEPTIONS: dict[str, type[exceptions.TrainingFailed]] = {
    "script": exceptions.ScriptFailed,
    "infrastructure": exceptions.InfrastructureFailed,
    "nobody": exceptions.TrainingFailed,
}


def summary(record: Record) -> dict[str, Any]:
    """Return the task's return value."""
    verdict = record.verdict
    return {
        "job": record.slot,
        "state": verdict.state if verdict else "submitted",
        "nodes": record.spec.nodes,
        "restarts": len(record.restarts),
        "result": storable(verdict.result) if verdict else None,
        "metrics": storable(verdict.metrics) if verdict else {},
        "checkpoint": verdict.checkpoint if verdict else None,
        "seconds": record.seconds.model_dump(),
        "gpu_hours": round(record.gpu_hours, 6),
    }


def storable(value: Any) -> Any:
    """Replace what an XCom cannot hold. JSON has no NaN or infinity, and PostgreSQL's JSON has no NUL character."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, str):
        return value.replace("\0", "\N{REPLACEMENT CHARACTER}")
    if isinstance(value, list):
        return [storable(item) for item in value]
    if isinstance(value, dict):
        return {storable(key): storable(item) for key, item in value.items()}
    return value


def failure(diagnosis: Diagnosis, no_retry_on: Collection[str]) -> exceptions.TrainingFailed:
    """Return the exception that the task raises."""
    treatment = CAUSES[diagnosis.cause]
    diagnosis, kind = diagnosis.replace(advice=diagnosis.advice or treatment.advice), EXCEPTIONS[treatment.blame]
    if diagnosis.cause in no_retry_on:  # Airflow skips the retries of an exception that is also of this type
        kind = type(kind.__name__, (kind, AirflowFailException), {"__module__": kind.__module__})
    return kind(str(diagnosis), storable(diagnosis.model_dump()))


def fill_outlet_events(operator: BaseOperator, context: Context, summary: dict[str, Any]) -> None:
    """Add the job's result to the task's asset events. Airflow sends them only if the task succeeds."""
    extra = {name: value for name, value in summary.items() if name in ("job", "checkpoint", "metrics")}
    for outlet in operator.outlets:
        if isinstance(outlet, Asset | AssetRef):
            context["outlet_events"][outlet].extra.update(extra)
