"""Stops a job for a task that does not own it."""

from __future__ import annotations

from typing import Any

from airflow_zernel.bridge import outcome, storage
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.backoff import retry_until_reachable
from airflow_zernel.core.job import Job, read_intact, read_named
from airflow_zernel.core.log import Log
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.record import Diagnosis
from airflow_zernel.core.stopping import stop_job, stop_lost_job

CONTACT_TIMEOUT = 300.0


async def cancel(backend: Backend, name: str, why: str, log: Log) -> dict[str, Any]:
    """Return what a training task does. Of a job whose record is lost, only the name and the state are known."""
    try:
        record, _ = await retry_until_reachable(lambda: read_intact(backend, name), log, CONTACT_TIMEOUT)
        if record is None and await stop_lost_job(backend, name, log):
            return {"job": name, "state": "cancelled"}
        job = Job(backend, record or await read_named(backend, name, log, CONTACT_TIMEOUT), log, CONTACT_TIMEOUT)
        if job.record.verdict:
            log.info(f"Job {name} has ended already: {job.record.state}.")
        else:
            await stop_job(Monitor(job, storage.open_url), Diagnosis(cause="cancelled", message=why))
        await job.clean_up()
        return outcome.summary(job.record)
    finally:
        await backend.close()
