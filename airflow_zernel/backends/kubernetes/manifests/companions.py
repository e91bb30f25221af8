"""The objects beside a manifest's job. One that we made lists the jobs that use it, and the last to end deletes it.

The list is on the object, and every write and deletion is of the version that was read, so no job can take up an
object just as another deletes it. An object with no list is not ours, and is never changed or deleted.
"""

from __future__ import annotations

import base64
import copy
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

from airflow_zernel.backends.kubernetes.api.client import ApiClient, NotFound
from airflow_zernel.backends.kubernetes.api.discovery import discover, require_permissions
from airflow_zernel.backends.kubernetes.api.resources import CONFIG_MAPS, Object, Resource, dig
from airflow_zernel.backends.kubernetes.common import names
from airflow_zernel.backends.kubernetes.manifests import objects
from airflow_zernel.backends.kubernetes.manifests.job import ManifestJob
from airflow_zernel.core.errors import Conflict, Refused
from airflow_zernel.core.log import Log
from airflow_zernel.core.spec import Companion

USERS = f"{names.PREFIX}users"  # an annotation: NAMESPACE/SLOT/GENERATION of each, with spaces between them
DIGEST = f"{names.PREFIX}digest"  # an annotation: of the object as its manifest gave it

# Deleting one would take along all that others have put in it.
PERMANENT = ("Namespace", "CustomResourceDefinition")
# A job that `cleanup` keeps holds these by a finalizer, so they are kept with it. They may hold data, so for good.
KEPT_WITH_THE_JOB = ("PersistentVolumeClaim", "PersistentVolume", "TrainingRuntime", "ClusterTrainingRuntime")


class Companions:
    """Creates, shares and deletes the objects beside one job. `items` are in the order of `manifest.companions`."""

    def __init__(self, client: ApiClient, job: ManifestJob) -> None:
        self._client, self._job, self._record = client, job, job.record
        self._me = f"{job.namespace}/{job.record.slot}/{job.record.generation}"

    async def prepare(self, items: Sequence[Object]) -> None:
        """Create the permanent ones, which the record may need, and make sure that the rest could be deleted.

        There is no dry run, since one may need another to exist, as a RoleBinding does its Role.
        """
        for ref, item in self._paired(items):
            resource, (namespace, name) = await objects.resource_of(self._client, item), self._place(ref)
            if await self._client.get(resource, namespace, name):
                continue
            if ref.kind in PERMANENT:
                with objects.as_bad_spec(item):
                    await self._client.ensure(resource, namespace, item)
            else:
                await require_permissions(self._client, namespace, [("delete", resource)])

    async def join(self, items: Sequence[Object], record: Object, log: Log) -> None:
        """Create those that are missing, and become a user of those that are ours. `record` refers to the job's."""
        for ref, item in self._paired(items):
            if ref.kind not in PERMANENT:
                resource = await objects.resource_of(self._client, item)
                # The cluster deletes an object with the last of its owners, should someone delete their records.
                may_own = resource.namespaced and self._place(ref)[0] == self._job.namespace
                owners = [record] if may_own and ref.kind not in KEPT_WITH_THE_JOB else []
                while not await self._try_to_join(resource, ref, item, owners, log):
                    pass

    async def leave(self) -> None:
        for ref in reversed(self._job.manifest.companions):
            if resource := await discover(self._client, ref.api_version, ref.kind):
                while not await self._try_to_leave(resource, ref):
                    pass

    async def _try_to_join(
        self, resource: Resource, ref: Companion, item: Object, owners: list[Object], log: Log
    ) -> bool:
        namespace, name = self._place(ref)
        with suppress(Conflict):
            if found := await self._client.get(resource, namespace, name):
                objects.raise_if_being_deleted(found, self._record.spec.start_timeout)
                return await self._try_to_share(resource, found, item, owners, log)
            with objects.as_bad_spec(item):
                await self._client.create(resource, namespace, self._body(resource, ref, item, owners))
            if ref.kind == "PersistentVolumeClaim" and self._record.spec.cleanup != "never":
                log.warning(f"The {ref.kind} {name} is deleted with the job. To keep its data, create it beforehand.")
            return True
        return False

    async def _try_to_share(
        self, resource: Resource, found: Object, item: Object, owners: list[Object], log: Log
    ) -> bool:
        what, differs = f"{resource.kind} {found['metadata']['name']}", _differs(found, item)
        if _users(found) and self._me not in _users(found):
            running = await self._other_running_users(found)
            if differs and running:  # This job would train on another's settings.
                raise Refused(
                    f"The {what} is in use by job {running[0].split('/')[1]}, and this manifest gives it other "
                    "content. Give it a name of its own in each task and run, with a template."
                )
            if differs and resource.kind not in KEPT_WITH_THE_JOB:  # It was left behind.
                await objects.delete_if_unchanged(self._client, resource, found)
                return False
            users = [*(_users(found) if resource.kind in KEPT_WITH_THE_JOB else running), self._me]
            try:
                await self._set_users(resource, found, users, owners)
            except NotFound:
                return False
        if differs:
            log.warning(f"The {what} exists already, with other content than the manifest's, and is used as it is.")
        elif not self._job.owns(found):
            log.info(f"The {what} exists already, and is used as it is.")
        return True

    async def _try_to_leave(self, resource: Resource, ref: Companion) -> bool:
        found = await self._client.get(resource, *self._place(ref))
        if not found or self._me not in _users(found):
            return True
        with suppress(Conflict, NotFound):
            if ref.kind not in KEPT_WITH_THE_JOB:
                others = await self._other_running_users(found)
            elif self._is_kept:
                await self._set_users(resource, found, [], [])  # From now on it is the user's.
                return True
            else:  # One that has ended may be about to keep it.
                others = [user for user in _users(found) if user != self._me]
            if others:
                await self._set_users(resource, found, others, [])
            else:
                await objects.delete_if_unchanged(self._client, resource, found)
            return True
        return False

    @property
    def _is_kept(self) -> bool:
        cleanup = self._record.spec.cleanup
        return cleanup == "never" or (cleanup == "on_success" and self._record.state != "succeeded")

    async def _other_running_users(self, found: Object) -> list[str]:
        """Return the other users that still run. Those in other namespaces cannot be checked, so they count."""
        home, others = self._job.namespace, [user for user in _users(found) if user != self._me]
        if not others:
            return []
        unfinished = f"{names.PART}=record,!{names.EXPIRES},{names.JOB}!={self._record.slot}"
        records = await self._client.list(CONFIG_MAPS, home, unfinished, only_metadata=True)
        running = tuple(f"{home}/{record['metadata']['name']}/" for record in records)
        return [user for user in others if user.startswith(running) or not user.startswith(f"{home}/")]

    async def _set_users(self, resource: Resource, found: Object, users: list[str], owners: list[Object]) -> None:
        """`owners` take the place of this job's record among the object's."""
        metadata = found["metadata"]
        metadata["annotations"][USERS] = " ".join(users)
        others = (each for each in metadata.get("ownerReferences", ()) if each["name"] != self._record.slot)
        metadata["ownerReferences"] = [*others, *owners]
        await self._client.call("PUT", objects.path_of(resource, found), found)

    def _paired(self, items: Sequence[Object]) -> list[tuple[Companion, Object]]:
        pairs = zip(self._job.manifest.companions, items, strict=True)
        return sorted(pairs, key=lambda pair: pair[0].kind not in PERMANENT)

    def _place(self, ref: Companion) -> tuple[str, str]:
        return ref.namespace or self._job.namespace, ref.name + self._job.key * ref.is_prefix

    def _body(self, resource: Resource, ref: Companion, item: Object, owners: list[Object]) -> Object:
        body, (namespace, name) = copy.deepcopy(item), self._place(ref)
        self._job.label(body)
        metadata = body["metadata"]
        metadata.update(name=name, namespace=namespace if resource.namespaced else None)
        metadata["labels"][names.PART] = "companion"
        metadata["annotations"].update({USERS: self._me, DIGEST: _digest(item)})
        metadata["ownerReferences"] = [*(metadata.get("ownerReferences") or ()), *owners]
        return body


def _users(found: Object) -> list[str]:
    return str(dig(found, "metadata", "annotations", USERS) or "").split()


def _differs(found: Object, item: Object) -> bool:
    """The cluster fills in defaults, so of an object that someone else made only the data can be compared."""
    digest = dig(found, "metadata", "annotations", DIGEST)
    return bool(digest != _digest(item)) if digest else _data(found) != _data(item)


def _digest(item: Object) -> str:
    """Hash the object without its metadata, whose labels often name the run."""
    return hashlib.sha256(json.dumps({**item, "metadata": None}, sort_keys=True).encode()).hexdigest()


def _data(item: Object) -> Object:
    data = {key: value or "" for field in ("data", "binaryData") for key, value in _entries(item, field)}
    if item["kind"] == "Secret":
        data = {key: "".join(str(value).split()) for key, value in data.items()}
    texts = _entries(item, "stringData")
    return {**data, **{key: base64.b64encode(str(text or "").encode()).decode() for key, text in texts}}


def _entries(item: Object, field: str) -> list[tuple[str, object]]:
    return list(item[field].items()) if isinstance(item.get(field), dict) else []
