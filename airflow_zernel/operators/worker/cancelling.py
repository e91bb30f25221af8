"""Stops a job for a task that does not own it."""

from __future__ import annotations

from airflow_zernel.bridge import storage
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.job import Job, read_named
from airflow_zernel.core.log import Log
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.stopping import stop_job

CONTACT_TIMEOUT = 300.0


async def cancel(backend: Backend, name: str, why: str, log: Log) -> Record:
    try:
        job = Job(backend, await read_named(backend, name, log, CONTACT_TIMEOUT), log, CONTACT_TIMEOUT)
        if job.record.verdict:
            log.info(f"Job {name} has ended already: {job.record.state}.")
        else:
            await stop_job(Monitor(job, storage.open_url), Diagnosis(cause="cancelled", message=why))
        await job.clean_up()
        return job.record
    finally:
        await backend.close()
