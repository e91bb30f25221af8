"""Shared watches: one list and one watch for each query, however many jobs in the event loop follow it."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from airflow_zernel.backends.kubernetes.api.client import ApiClient, split_lines
from airflow_zernel.backends.kubernetes.api.credentials import ApiCredentials
from airflow_zernel.backends.kubernetes.api.resources import Object, Resource, dig
from airflow_zernel.backends.sharing import Shared, spawn
from airflow_zernel.core.backoff import Backoff
from airflow_zernel.core.errors import Refused, Unreachable, ZernelError

# The server ends each watch after this long. One that outlasts it in silence has lost its connection.
WATCH_SECONDS = 120
SILENCE_MARGIN = 15
# A watch that stays open this long has worked, even if it had nothing to report before a proxy cut it.
SOUND_WATCH_SECONDS = 2
ALL = "all"  # the key of every object, in a query that sorts with `everything`
MAX_EVENT_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Label:
    """Sorts objects by the value of a label."""

    name: str

    def __call__(self, item: Object) -> str | None:
        value: str | None = dig(item, "metadata", "labels", self.name)
        return value


def everything(item: Object) -> str:
    return ALL


@dataclass(frozen=True)
class Query:
    """What to watch. Views with equal queries share a watch, so `key` must be a `Label` or a module's function."""

    resource: Resource
    namespace: str
    selector: str
    key: Callable[[Object], str | None]  # sorts the objects among the views. An object with no key is not kept.


class ObjectView:
    """The objects of one key in a shared watch, as last reported."""

    def __init__(self, informer: Informer, key: str, changed: Callable[[], None], *, keep_deleted: bool) -> None:
        self._informer, self._key, self.changed = informer, key, changed
        self._keep_deleted = keep_deleted
        self._deleted: list[Object] = []
        self._crash: BaseException | None = None

    @property
    def live(self) -> dict[str, Object]:
        """The objects that exist, by UID."""
        return self._informer.objects.get(self._key, {})

    @property
    def is_synced(self) -> bool:
        """False until the first list has arrived. Even then, a change made a moment ago may be missing."""
        return self._informer.is_synced

    def take_deleted(self) -> list[Object]:
        """Return the objects that have gone since the last call, as they last were. It needs `keep_deleted`."""
        deleted, self._deleted = self._deleted, []
        return deleted

    def outage(self) -> str | None:
        """Return why the view is not kept up to date, if waiting may help. Otherwise raise the reason."""
        self.raise_if_broken()
        error = self._informer.error
        if error and not isinstance(error, Unreachable) and not (self.is_synced and isinstance(error, Refused)):
            raise error
        return str(error) if error else None

    def raise_if_broken(self) -> None:
        """Raise the error that has ended the watch's background task, if any."""
        if self._crash:
            raise self._crash

    def note_deleted(self, item: Object) -> None:
        if self._keep_deleted:
            self._deleted.append(item)

    def note_crash(self, error: BaseException) -> None:
        self._crash = error
        self.changed()


class Informer:
    """Keeps the objects of one query up to date in a background task, and tells its views of each change."""

    def __init__(self, credentials: ApiCredentials, query: Query) -> None:
        self.objects: dict[str, dict[str, Object]] = {}
        self.views: dict[str, list[ObjectView]] = {}
        self.is_synced = False
        self.error: ZernelError | None = None
        self._client, self._query = connect(credentials), query
        self._version: str | None = None
        self._has_progressed = False  # The last watch reported something, or stayed open.
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Start the task unless it runs. After a crash, this keeps new views from sharing a dead watch."""
        if self._task is None:
            self._version, self.is_synced = None, False
            self._task = spawn(self._run())
            self._task.add_done_callback(self._on_done)

    async def close(self) -> None:
        try:
            if self._task:
                self._task.cancel()
                await asyncio.wait([self._task])
        finally:
            await disconnect(self._client)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        self._task = None
        error = None if task.cancelled() else task.exception()
        for view in self._all_views():
            view.note_crash(error or RuntimeError(f"The watch of {self._query.resource} was cancelled unexpectedly."))

    async def _run(self) -> None:
        backoff, has_failed = Backoff(0.2, 10), False
        while True:
            self._has_progressed = False
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
                has_failed = False
            except ZernelError as error:
                # A connection that breaks is routine. It is an outage when the next one fails without having worked.
                if not self.is_synced or (has_failed and not self._has_progressed):
                    self._report(error)
                has_failed = True
            if self._has_progressed:
                backoff.reset()
            await backoff.sleep()

    async def _list(self) -> None:
        query, found = self._query, {}
        async for page in self._client.pages(query.resource, query.namespace, query.selector):
            found.update({item["metadata"]["uid"]: _slim(item) for item in page["items"] or () if query.key(item)})
            version = page["metadata"]["resourceVersion"]
        self.error = None
        for item in [item for items in self.objects.values() for uid, item in items.items() if uid not in found]:
            self._store(item, deleted=True)
        for item in found.values():
            self._store(item)
        self._version, self.is_synced = version, True
        self._wake_all()

    async def _watch(self) -> None:
        query = self._query
        parameters = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "labelSelector": query.selector,
            "resourceVersion": self._version,
            "timeoutSeconds": WATCH_SECONDS,
        }
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=WATCH_SECONDS + SILENCE_MARGIN)
        path, version = query.resource.path(query.namespace), self._version
        if self.error:
            self._version = None  # If the version is why watches fail, a list is the way out.
        async with self._client.open("GET", path, params=parameters, timeout=timeout) as response:
            self._version = version
            self._report(None)
            opened = time.monotonic()
            try:
                async for lines in split_lines(response.content.iter_any(), MAX_EVENT_BYTES):
                    for line in lines:
                        if not self._apply(line):
                            return
                    await asyncio.sleep(0)
            finally:
                has_moved_on = self._version not in (None, version)
                self._has_progressed = has_moved_on or time.monotonic() - opened >= SOUND_WATCH_SECONDS

    def _apply(self, line: bytes) -> bool:
        try:
            event = json.loads(line)
        except ValueError:
            raise Unreachable("The Kubernetes API server broke off a watch.") from None
        if event["type"] == "ERROR":  # As a rule 410: the version is too old to go on from.
            self._version = None
            return False
        self._version = event["object"]["metadata"]["resourceVersion"]
        if event["type"] != "BOOKMARK":
            self._store(_slim(event["object"]), deleted=event["type"] == "DELETED")
        return True

    def _store(self, item: Object, *, deleted: bool = False) -> None:
        key, uid = self._query.key(item), item["metadata"]["uid"]
        if not key:
            return
        items = self.objects.setdefault(key, {})
        items[uid] = item
        if deleted:
            del items[uid]
        if not items:
            del self.objects[key]
        for view in self.views.get(key, ()):
            if deleted:
                view.note_deleted(item)
            view.changed()

    def _report(self, error: ZernelError | None) -> None:
        is_news, self.error = str(error) != str(self.error), error
        if is_news:
            self._wake_all()

    def _wake_all(self) -> None:
        for view in self._all_views():
            view.changed()

    def _all_views(self) -> list[ObjectView]:
        return [view for views in self.views.values() for view in views]


def _slim(item: Object) -> Object:
    item["metadata"].pop("managedFields", None)  # Half of a pod's size.
    return item


_clients: Shared[ApiClient] = Shared()
_informers: Shared[Informer] = Shared()


def connect(credentials: ApiCredentials) -> ApiClient:
    """Return the event loop's client for these credentials. Give it back with `disconnect`."""
    return _clients.acquire(credentials.key, lambda: ApiClient(credentials))


async def disconnect(client: ApiClient) -> None:
    await _clients.release(client.credentials.key)


@asynccontextmanager
async def observe(
    credentials: ApiCredentials, query: Query, key: str, changed: Callable[[], None], *, keep_deleted: bool = False
) -> AsyncIterator[ObjectView]:
    """Follow the objects that `query` sorts under `key`. `changed` is called whenever the view has changed."""
    informer = _informers.acquire((credentials, query), lambda: Informer(credentials, query))
    informer.start()
    view = ObjectView(informer, key, changed, keep_deleted=keep_deleted)
    informer.views.setdefault(key, []).append(view)
    try:
        yield view
    finally:
        informer.views[key].remove(view)
        if not informer.views[key]:
            del informer.views[key]
        await _informers.release((credentials, query))
