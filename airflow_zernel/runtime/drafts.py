"""Check an operator's rendered arguments and turn them into a job, without creating anything."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from airflow_zernel.compat import conf
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.diagnosis import signatures
from airflow_zernel.core.identity import Attempt, Task
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Record
from airflow_zernel.core.shipping.bundle import Bundle, pack

if TYPE_CHECKING:
    from airflow_zernel.operators.base import JobOperator


@dataclass(frozen=True)
class Draft:
    backend: Backend
    record: Record
    bundle: Bundle | None


def draw_up(operator: JobOperator, context: Any, task: Task, attempt: Attempt, scratch: Path, log: Log) -> Draft:
    """The bundle lies in `scratch`."""
    began = time.time()
    spec, members = operator._describe(context, scratch, log)
    backend = operator._backend()
    bundle = pack(members, scratch / "bundle.tar.gz", backend.code_limit) if members else None
    record = Record(
        task=task,
        owner=attempt,
        spec=spec,
        target=backend.target,
        code=bundle.digest if bundle else None,
        created_at=began,
        phase_since=began,
        deadline=began + operator.execution_timeout.total_seconds() if operator.execution_timeout else None,
        lost_after=backend.lost_after,
        signatures=signatures.load(conf.get("zernel", "signatures_file", fallback="")),
    )
    backend.plan(record)  # raises for what this target cannot run
    return Draft(backend, record, bundle)
