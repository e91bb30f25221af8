"""One list and one watch for each kind and namespace, however many jobs in the event loop follow it."""

from __future__ import annotations

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from airflow_zernel.backends.kubernetes.api.client import Client, split_lines
from airflow_zernel.backends.kubernetes.api.credentials import Credentials
from airflow_zernel.backends.kubernetes.api.resources import Object, Resource, dig
from airflow_zernel.backends.sharing import Shared, spawn
from airflow_zernel.core.errors import Refused, Unreachable, ZernelError

# The server ends each watch after this long. One that outlasts it in silence has lost its connection.
WATCH_SECONDS = 120
SILENCE_MARGIN = 15
LONGEST_PAUSE = 10
LONGEST_EVENT = 16 * 2**20


@dataclass(frozen=True)
class Label:
    """Sorts objects by the value of a label."""

    name: str

    def __call__(self, item: Object) -> str | None:
        value: str | None = dig(item, "metadata", "labels", self.name)
        return value


@dataclass(frozen=True)
class Query:
    """Views with equal queries share a watch, so `key` must be a `Label` or a module's function."""

    resource: Resource
    namespace: str
    selector: str
    key: Callable[[Object], str | None]  # whose an object is; those of nobody are not kept


class View:
    """The objects of one key, by UID, as last heard of."""

    def __init__(self, informer: Informer, key: str, changed: Callable[[], None]) -> None:
        self._informer, self._key, self.changed = informer, key, changed
        self.deleted: dict[str, Object] = {}  # those that went while this view was open, as they last were

    @property
    def live(self) -> dict[str, Object]:
        return self._informer.objects.get(self._key, {})

    @property
    def synced(self) -> bool:
        """False until the first list has arrived. Even then, a change made a moment ago may be missing."""
        return self._informer.synced

    @property
    def error(self) -> Exception | None:
        """Why the view is not being kept up to date."""
        return self._informer.error

    def outage(self) -> str | None:
        """What to wait for, if anything. Raises what has been refused from the start, since waiting will not help."""
        error = self.error
        if error and not isinstance(error, Unreachable) and not (self.synced and isinstance(error, Refused)):
            raise error
        return str(error) if error else None


class Informer:
    def __init__(self, credentials: Credentials, query: Query) -> None:
        self.objects: dict[str, dict[str, Object]] = {}
        self.views: dict[str, list[View]] = {}
        self.synced = False
        self.error: Exception | None = None
        self._client, self._query = connect(credentials), query
        self._version: str | None = None
        self._task = spawn(self._run())

    async def close(self) -> None:
        self._task.cancel()
        try:
            await asyncio.wait([self._task])
        finally:
            await disconnect(self._client)

    async def _run(self) -> None:
        failures, clock = 0, asyncio.get_running_loop().time
        while True:
            began = clock()
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
            except ZernelError as error:
                # A connection that breaks is routine. It is an outage when the next one fails too.
                if not self.synced or (failures and clock() - began < WATCH_SECONDS):
                    self._report(error)
            except Exception as error:
                self._version = None
                self._report(error)
            else:
                failures = 0
            failures += 1
            await asyncio.sleep(min(0.1 * 2 ** min(failures, 10), LONGEST_PAUSE) * random.uniform(0.5, 1))

    async def _list(self) -> None:
        query, found = self._query, {}
        async for page in self._client.pages(query.resource, query.namespace, query.selector):
            found.update({item["metadata"]["uid"]: _slim(item) for item in page["items"] if query.key(item)})
            version = page["metadata"]["resourceVersion"]
        self.error = None
        for item in [item for items in self.objects.values() for uid, item in items.items() if uid not in found]:
            self._store(item, deleted=True)
        for item in found.values():
            self._store(item)
        self._version, self.synced = version, True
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
            async for lines in split_lines(response.content.iter_any(), LONGEST_EVENT):
                for line in lines:
                    if not self._apply(line):
                        return
                await asyncio.sleep(0)

    def _apply(self, line: bytes) -> bool:
        try:
            event = json.loads(line)
        except ValueError:
            raise Unreachable("The Kubernetes API server's watches break off.") from None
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
                view.deleted[uid] = item
            view.changed()

    def _report(self, error: Exception | None) -> None:
        is_news, self.error = str(error) != str(self.error), error
        if is_news:
            self._wake_all()

    def _wake_all(self) -> None:
        for views in self.views.values():
            for view in views:
                view.changed()


def _slim(item: Object) -> Object:
    item["metadata"].pop("managedFields", None)  # Half of a pod's size.
    return item


_clients: Shared[Client] = Shared()
_informers: Shared[Informer] = Shared()


def connect(credentials: Credentials) -> Client:
    """The event loop's client for these credentials. Give it back with `disconnect`."""
    return _clients.acquire(credentials.key, lambda: Client(credentials))


async def disconnect(client: Client) -> None:
    await _clients.release(client.key)


@asynccontextmanager
async def observe(credentials: Credentials, query: Query, key: str, changed: Callable[[], None]) -> AsyncIterator[View]:
    """Follow the objects that `query` sorts under `key`. `changed` is called whenever the view has changed."""
    informer = _informers.acquire((credentials, query), lambda: Informer(credentials, query))
    view = View(informer, key, changed)
    informer.views.setdefault(key, []).append(view)
    try:
        yield view
    finally:
        informer.views[key].remove(view)
        if not informer.views[key]:
            del informer.views[key]
        await _informers.release((credentials, query))
