"""The steps that create things. Only a worker takes them, and each is recorded, so any of them can be its last."""

from __future__ import annotations

import contextlib
import secrets
import time
from collections.abc import Callable, Mapping

from airflow_zernel.core import accounts
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.claim import claim
from airflow_zernel.core.diagnosis.rules import is_troubled
from airflow_zernel.core.errors import Conflict, Superseded
from airflow_zernel.core.halting import halt
from airflow_zernel.core.job import Job, patiently
from airflow_zernel.core.log import Log
from airflow_zernel.core.monitor import glance
from airflow_zernel.core.output.archive import Storage
from airflow_zernel.core.record import Diagnosis, Record
from airflow_zernel.core.shipping.bundle import Bundle

# A target that has never answered may be a typing mistake, so it gets less time than one that holds a job.
FIRST_CONTACT = 300.0
REPLACED = Diagnosis(cause="cancelled", message="A later attempt at the task replaced the job.")


async def take_slot(
    backend: Backend,
    draft: Record,
    log: Log,
    check: Callable[[Record], None] = lambda draft: None,
    storage: Storage | None = None,
) -> Job:
    """Make `draft.owner` the owner of the slot's one job: the one that is there, or else the draft, after `check`."""
    attempt = draft.owner
    first = attempt.try_number <= 1
    patience = min(draft.spec.start_timeout, FIRST_CONTACT) if first else draft.spec.start_timeout
    if first:  # it has nothing to adopt, so it need not reach the target to fail
        check(draft)
    while True:
        found = await patiently(
            lambda: backend.records.read(draft.slot, None if first else draft.spec.nodes), log, patience
        )
        action = claim(found, attempt)
        if found and action == "give_way":
            raise Superseded(f"Job {draft.slot} belongs to a later attempt (try {found.owner.try_number}).")
        # Whoever loses a race here reads the record again, and claims anew.
        with contextlib.suppress(Conflict, Superseded):
            if found and action == "adopt" and not await _is_doomed(backend, found):
                return await _adopt(backend, found, draft, log)
            if not first:
                check(draft)
            await patiently(lambda: backend.check(draft, log), log, patience)
            previous = found and await _retire(Job(backend, found, log), storage, draft.spec.start_timeout)
            return await _submit(backend, draft, previous, log)


async def stage(job: Job, bundle: Bundle | None) -> None:
    await job.ask(lambda: job.backend.stage(job.record, bundle, job.log))
    await job.update(lambda record: record.replace(staged=True))


async def launch(job: Job, values: Mapping[str, str]) -> None:
    """Place the current generation and start it, if there is room. `values` are its secrets."""
    backend = job.backend
    if job.record.hosts is None:
        if job.record.generation > job.record.first_generation:
            previous = job.record.replace(generation=job.record.generation - 1)
            await job.ask(lambda: backend.remove(previous, keep_code=True))
        hosts = await job.ask(lambda: backend.place(job.record))
        if hosts is None:
            return
        await job.update(lambda record: _placed(record, hosts))
    if job.record.stop or job.record.verdict:
        return

    record, token = job.record, secrets.token_hex(32)
    job.log.info(f"Starting {record.name}" + (f" on {', '.join(record.hosts)}." if record.hosts else "."))
    await job.ask(lambda: backend.start(record, values, token))
    try:
        await job.update(lambda current: current.replace(started=True) if current.name == record.name else current)
    except Superseded:
        await _disown(job, record)
        raise
    if job.record.stop:  # it came while we were starting, and may have found nothing to stop
        await job.ask(lambda: backend.stop(record))


def _placed(record: Record, hosts: list[str]) -> Record:
    if record.stop or record.verdict or record.hosts is not None:
        return record
    return (accounts.enter(record, "starting", time.time()) if hosts else record).replace(hosts=hosts)


async def _disown(job: Job, started: Record) -> None:
    """Stop a generation that we started too late, unless a retry has adopted it."""
    current = await job.ask(lambda: job.backend.records.read(started.slot))
    if current is None or current.name != started.name or current.stop:
        await job.ask(lambda: job.backend.stop(started))


async def _is_doomed(backend: Backend, record: Record) -> bool:
    """Whether the job failed while nobody was watching. Adopting it would spend a retry on no training."""
    if record.verdict:
        return False
    snapshot = await glance(backend, record) if record.started else None
    if snapshot and snapshot.says("succeeded"):
        return False
    return bool(snapshot and is_troubled(snapshot)) or time.time() >= (record.deadline or float("inf"))


async def _adopt(backend: Backend, found: Record, draft: Record, log: Log) -> Job:
    adopted = await patiently(lambda: backend.records.write(found.replace(owner=draft.owner)), log)
    log.info(f"Adopted job {found.name} ({found.state}) from try {found.owner.try_number}.")
    changed = [name for name, value in draft.spec if getattr(found.spec, name) != value]
    changed += [name for name in ("code", "target") if getattr(found, name) != getattr(draft, name)]
    if changed:
        log.warning(f"it keeps the {', '.join(changed)} that it began with. Clear the task to apply the change.")
    return Job(backend, adopted, log)


async def _retire(job: Job, storage: Storage | None, patience: float) -> Record:
    if not job.record.verdict:
        job.log.info(f"Stopping job {job.record.name} of try {job.record.owner.try_number} before starting a new one.")
    await halt(job, REPLACED, storage, patience=patience)
    await job.remove()
    return job.record


async def _submit(backend: Backend, draft: Record, previous: Record | None, log: Log) -> Job:
    generation = previous.generation + 1 if previous else 1
    record = draft.replace(
        revision=previous and previous.revision,
        generation=generation,
        first_generation=generation,
        phase_since=time.time(),
    ).after(previous)
    job = Job(backend, await patiently(lambda: backend.records.write(record), log), log)
    log.info(f"Submitting job {record.name}:\n{backend.plan(record)}")
    return job
