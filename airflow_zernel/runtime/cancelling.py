"""End a job on behalf of a task that does not own it."""

from __future__ import annotations

import asyncio
import contextlib

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.halting import halt
from airflow_zernel.core.job import Job
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.runtime import onlooker
from airflow_zernel.runtime.connections import targets

CONTACT_PATIENCE = 300.0
LOOK_PATIENCE = 30.0


async def cancel(backend: Backend, name: str, why: str, log: Log) -> Record:
    try:
        job = Job(backend, await onlooker.find(backend, name, log, CONTACT_PATIENCE), log)
        if job.record.verdict:
            log.info(f"Job {name} has ended already: {job.record.state}.")
        else:
            await halt(job, await _own_failure(job) or Diagnosis(cause="cancelled", message=why), targets.storage)
        await asyncio.wait_for(job.clean_up(), CONTACT_PATIENCE)
        return job.record
    finally:
        await backend.close()


async def _own_failure(job: Job) -> Diagnosis | None:
    """A job that failed while nobody was following it should not go down as cancelled."""
    with contextlib.suppress(asyncio.TimeoutError):
        async with contextlib.aclosing(onlooker.sightings(job.backend, job.record.slot, job.log)) as sightings:
            return (await asyncio.wait_for(anext(sightings), LOOK_PATIENCE)).diagnosis
    return None
