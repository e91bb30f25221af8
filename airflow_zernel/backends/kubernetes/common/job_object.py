"""Where a generation's job object and pods are, and whether the job object is still to come, there, or gone."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from airflow_zernel.backends.kubernetes.api.client import ApiClient
from airflow_zernel.backends.kubernetes.api.informer import Query
from airflow_zernel.backends.kubernetes.api.resources import Object, Resource, is_deleted
from airflow_zernel.backends.kubernetes.common.records import ConfigMapRecordStore, is_same_generation
from airflow_zernel.core.errors import UnreadableRecord
from airflow_zernel.core.record import Record, Stop

Subscription = tuple[Query, str]  # a shared watch, and the key of the objects that are wanted from it


@dataclass(frozen=True)
class JobAddress:
    """How to get one generation's objects, by a request or from a shared watch."""

    resource: Resource
    namespace: str
    name: str
    pod_selectors: list[str]
    job_subscription: Subscription
    pod_subscriptions: list[Subscription]
    owns: Callable[[Object], bool] = lambda item: True  # False for someone else's object of the same name

    @property
    def title(self) -> str:
        return f"{self.resource.kind} {self.name}"


class JobObject:
    """What is known of a generation's job object. A shared watch may lag, so only `refresh` proves that it is gone."""

    def __init__(self, client: ApiClient, record: Record, address: JobAddress) -> None:
        self._client, self._record, self._address = client, record, address
        self._watched: Object | None = None
        self.current: Object | None = None
        self.last_seen: Object | None = None
        self.is_gone = False
        self.stop: Stop | None = record.stop  # as it was recorded when the object was found deleted

    @property
    def is_deleted(self) -> bool:
        """It is gone, or only a finalizer keeps it. Either way it gets no more pods."""
        return self.is_gone or is_deleted(self.current)

    @property
    def is_watched(self) -> bool:
        """The shared watch has it, and so will report its next change."""
        return self._watched is not None

    def update(self, live: list[Object], deleted: list[Object]) -> None:
        """Take what the shared watch has."""
        self.last_seen = next(filter(self._address.owns, deleted), self.last_seen)
        watched = next(filter(self._address.owns, live), None)
        if watched is not self._watched:
            self._watched = watched
            self._set(watched)

    async def refresh(self) -> None:
        """Ask the server. If it lacks the object, the record says whether that is still to come, or why it went."""
        if self.is_gone:
            return
        was_created = self._record.started or self.last_seen
        await self._get()
        if self.current and not is_deleted(self.current):
            return
        stored = await self._stored_record()
        self.stop = (stored or self._record).stop
        if stored and not (was_created or stored.stop or stored.verdict):
            if not stored.started:
                return
            await self._get()  # It may have been created since we asked.
        self.is_gone = self.current is None

    async def _get(self) -> None:
        address = self._address
        found = await self._client.get(address.resource, address.namespace, address.name)
        self._set(found if found and address.owns(found) else None)

    def _set(self, item: Object | None) -> None:
        if not self.is_gone:
            self.current, self.last_seen = item, item or self.last_seen

    async def _stored_record(self) -> Record | None:
        with suppress(UnreadableRecord):  # The core reports that.
            stored = await ConfigMapRecordStore(self._client, self._address.namespace).read(self._record.slot)
            return stored if stored and is_same_generation(stored, self._record) else None
        return None
