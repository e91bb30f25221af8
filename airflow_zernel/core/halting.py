"""Stop a job for someone who cannot wait for ever."""

from __future__ import annotations

import asyncio

from airflow_zernel.core.errors import Unreachable
from airflow_zernel.core.job import Job
from airflow_zernel.core.monitor import Monitor, Observer
from airflow_zernel.core.output.archive import Storage
from airflow_zernel.core.record import Diagnosis


async def halt(
    job: Job, reason: Diagnosis, storage: Storage | None, observer: Observer | None = None, *, patience: float = 0
) -> None:
    """Wait for as long as a stop can take, and `patience` more. If this gives up, the stop still stands."""
    try:
        await asyncio.wait_for(Monitor(job, storage, observer).halt(reason), job.record.longest_stop + patience)
    except asyncio.TimeoutError:
        raise Unreachable(
            f"Job {job.record.name} may still be running: its nodes have not confirmed the stop, and until they do "
            "nothing replaces it. Bring them back, or, if they are off for good, run: "
            f"airflow-zernel cancel --force {job.record.slot}"
        ) from None
