"""Records as ConfigMaps. A record owns the job's other objects, so the cluster deletes them with it."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from airflow_zernel.backends.kubernetes.api.client import ApiClient, NotFound, Rejected
from airflow_zernel.backends.kubernetes.api.resources import CONFIG_MAPS, Object, dig, is_deleted, reference
from airflow_zernel.backends.kubernetes.common import names
from airflow_zernel.core.errors import Conflict, Unreachable, UnreadableRecord
from airflow_zernel.core.identity import Task
from airflow_zernel.core.record import RETENTION, Record
from airflow_zernel.core.stored import dump_record, load_record

FILE = "record.json"
# More than the one record that a submission adds, and few enough to add nothing to its time.
MAX_PRUNED = 5
MAX_PRUNED_FOR_ROOM = 200  # at each refusal by a quota
# A quota counts an object until its controller has seen it go. What a record owns goes later still.
RECOUNT_SECONDS = 60
# The same, when we found nothing to delete: a task that started with ours may have just done so.
SHORT_RECOUNT_SECONDS = 3


class ConfigMapRecordStore:
    """The `RecordStore` of one namespace: one ConfigMap for each slot."""

    def __init__(self, client: ApiClient, namespace: str) -> None:
        self._client, self._namespace = client, namespace
        self._room_expected_until: float | None = None

    async def read(self, slot: str, nodes: int | None = None) -> Record | None:
        if not re.fullmatch(names.DNS_NAME, str(slot)):  # A person may have typed it, and it becomes part of a path.
            return None
        stored = await self._client.get(CONFIG_MAPS, self._namespace, slot)
        record = _load(stored) if stored else None
        if isinstance(record, UnreadableRecord):
            raise record
        return record

    async def owner(self, record: Record) -> Object | None:
        """Return a reference to the stored record, or None unless that still wants this generation to run."""
        stored = await self._client.get(CONFIG_MAPS, self._namespace, record.slot)
        now = _load(stored) if stored else None
        if stored and isinstance(now, Record) and is_same_generation(now, record) and not (now.stop or now.verdict):
            return reference(stored)
        return None

    async def is_over(self, record: Record) -> bool:
        """Whether the stored record clearly says that this generation's objects must go."""
        try:
            now = await self.read(record.slot)
        except UnreadableRecord:
            return False
        if now is None or now.generation != record.generation:
            return True
        # If another job has this generation's number, the objects of that name may be its own.
        return is_same_generation(now, record) and bool(now.stop or now.verdict)

    async def write(self, record: Record) -> Record:
        body = _dump(record)
        if record.revision is None:
            await self._prune(record.task.deployment, MAX_PRUNED)
            async with self.making_room(record):
                stored = await self._client.create(CONFIG_MAPS, self._namespace, body)
        else:
            try:
                stored = await self._client.call("PUT", CONFIG_MAPS.path(self._namespace, record.slot), body)
            except NotFound:
                raise Conflict(f"The record of {record.slot} has been deleted.") from None
        return record.replace(revision=stored["metadata"]["resourceVersion"])

    async def list(self, deployment: str, like: Task | None = None) -> Sequence[Record | UnreadableRecord]:
        selector = f"{_of(deployment)},{names.runs_of(like)}" if like else _of(deployment)
        return [_load(each) for each in await self._client.list(CONFIG_MAPS, self._namespace, selector)]

    async def delete(self, record: Record) -> None:
        await self._delete(record.slot, record.revision)

    async def _delete(self, slot: str, revision: str | None) -> None:
        with suppress(Conflict):
            await self._client.delete(CONFIG_MAPS, self._namespace, slot, revision=revision)

    @asynccontextmanager
    async def making_room(self, record: Record) -> AsyncIterator[None]:
        """If a quota refuses an object, delete expired records, and raise `Unreachable` while that may still help."""
        try:
            yield
        except Rejected as error:
            if not error.is_over_quota:
                raise
            await self._prune(record.task.deployment, MAX_PRUNED_FOR_ROOM)
            self._room_expected_until = self._room_expected_until or time.monotonic() + SHORT_RECOUNT_SECONDS
            if time.monotonic() < self._room_expected_until:
                raise Unreachable(
                    f"A quota is full, and may still count expired jobs that were deleted: {error}"
                ) from None
            advice = (
                "Finished jobs keep a ConfigMap, and whatever `cleanup` leaves, for 14 days. Ask for a larger quota."
            )
            raise Rejected(error.status, f"{error}. {advice}") from None

    async def _prune(self, deployment: str, limit: int) -> None:
        """Delete some of the deployment's expired records."""
        selector = f"{_of(deployment)},{names.EXPIRES}<{int(time.time())}"
        listed = await self._client.list(CONFIG_MAPS, self._namespace, selector, only_metadata=True)
        # One that a finalizer holds would be found again each time.
        if expired := [each["metadata"] for each in listed if not is_deleted(each)][:limit]:
            self._room_expected_until = time.monotonic() + RECOUNT_SECONDS
            await asyncio.gather(*(self._delete(each["name"], each["resourceVersion"]) for each in expired))


def is_same_generation(one: Record, other: Record) -> bool:
    """After a record was lost, another job in the slot may have the same generation number."""
    return (one.created_at, one.generation) == (other.created_at, other.generation)


def _of(deployment: str) -> str:
    return f"{names.PART}=record,{names.DEPLOYMENT}={names.label_value(deployment)}"


def _dump(record: Record) -> Object:
    metadata = {
        **names.side_metadata(record, record.slot, names.job_metadata(record)),
        "resourceVersion": record.revision,
    }
    metadata["labels"][names.PART] = "record"
    if record.verdict:
        metadata["labels"][names.EXPIRES] = str(int(record.verdict.at + RETENTION))
    return CONFIG_MAPS.new(metadata, data={FILE: dump_record(record)})


def _load(stored: Object) -> Record | UnreadableRecord:
    metadata = stored["metadata"]
    return load_record(dig(stored, "data", FILE) or "", metadata["name"], metadata["resourceVersion"])
