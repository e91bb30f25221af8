"""The Kubernetes backend, extended to the records that hold a user's manifest."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace

from airflow_zernel.backends.kubernetes.api.client import Rejected
from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.backend import KubernetesBackend
from airflow_zernel.backends.kubernetes.manifests.companions import Companions
from airflow_zernel.backends.kubernetes.manifests.job import ManifestJob
from airflow_zernel.backends.kubernetes.manifests.submitted import Submitted
from airflow_zernel.backends.kubernetes.manifests.watch import Watch
from airflow_zernel.core import documents
from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.core.facts import Lines, Snapshot
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Record
from airflow_zernel.core.shipping.bundle import Bundle


class ManifestBackend(KubernetesBackend):
    """It serves both sorts of record, so whoever holds a namespace's backend can follow or stop any job in it."""

    # The objects beside the job. They may be Secrets, so only the worker that submits it has them, in its memory.
    companions: Sequence[Object] = ()

    def plan(self, record: Record) -> str:
        if not (job := self._job(record)):
            return super().plan(record)
        notes = "".join(f"# Beside it: the {each.kind} {each.name}.\n" for each in job.manifest.companions)
        return notes + documents.dump([job.body(record.phase_since)])

    async def check(self, record: Record, log: Log) -> None:
        if not (job := self._job(record)):
            await super().check(record, log)
            return
        submitted = Submitted(self.client, job)
        await submitted.require_permissions()
        await Companions(self.client, job).prepare(self.companions)
        try:
            await submitted.rehearse(log)
        except BadSpec:
            if not self.companions:  # It may need them, as a TrainJob does its runtime. Then only `start` can tell.
                raise

    async def stage(self, record: Record, bundle: Bundle | None, log: Log) -> None:
        await super().stage(record, bundle, log)
        if (job := self._job(record)) and (owner := await self.records.owner(record)):
            await Companions(self.client, job).join(self.companions, owner, log)
            await self._stop_if_over(record)

    async def start(self, record: Record, secrets: Mapping[str, str], token: str) -> None:
        if not (job := self._job(record)):
            await super().start(record, secrets, token)
        elif owner := await self.records.owner(record):
            await Submitted(self.client, job).create(owner)
            await self._stop_if_over(record)

    async def watch(self, record: Record) -> AsyncGenerator[Snapshot | Lines, None]:
        job = self._job(record)
        async with aclosing(Watch(self.credentials, self.client, job).run() if job else super().watch(record)) as facts:
            async for fact in facts:
                yield replace(fact, has_room=True) if record.hosts is None and isinstance(fact, Snapshot) else fact

    async def stop(self, record: Record) -> None:
        if not (job := self._job(record)):
            await super().stop(record)
            return
        await Submitted(self.client, job).stop()
        # Now, since the caller may be about to die. A refusal must not cost the verdict, and `remove` reports it.
        with suppress(Rejected):
            await Companions(self.client, job).leave()

    async def remove(self, record: Record, *, keep_code: bool = False) -> None:
        if not (job := self._job(record)):
            await super().remove(record, keep_code=keep_code)
            return
        await Submitted(self.client, job).remove()
        await Companions(self.client, job).leave()

    async def set_priority(self, slot: str, priority_class: str) -> None:
        if (record := await self.records.read(slot)) and (job := self._job(record)):
            raise Refused(f"Job {slot} is a manifest's, which sets its own priority. Edit the {job.title} itself.")
        await super().set_priority(slot, priority_class)

    def pod_selector(self, record: Record) -> str:
        job = self._job(record)
        return job.pod_selectors[0] if job else super().pod_selector(record)

    async def _stop_if_over(self, record: Record) -> None:
        """It may have been stopped while we created something, by someone who found nothing to delete yet."""
        if not await self.records.owner(record):
            await self.stop(record)

    def _job(self, record: Record) -> ManifestJob | None:
        return ManifestJob(record, record.spec.manifest, self.namespace) if record.spec.manifest else None
