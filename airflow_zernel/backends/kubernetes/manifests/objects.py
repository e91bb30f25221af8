"""Create and delete a manifest's objects. Only what bears our labels is ever deleted, and nothing is changed."""

from __future__ import annotations

import base64
import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from airflow_zernel.backends.kubernetes import names, preflight, queues
from airflow_zernel.backends.kubernetes.client import Client, Forbidden, NotFound, Rejected
from airflow_zernel.backends.kubernetes.manifests.job import DEADLINE, ManifestJob
from airflow_zernel.backends.kubernetes.manifests.kinds import POD, discover, is_suspended
from airflow_zernel.backends.kubernetes.resources import CONFIG_MAPS, PODS, Object, Resource, dig
from airflow_zernel.backends.kubernetes.store import Store
from airflow_zernel.core.backend import Say
from airflow_zernel.core.errors import BadSpec, Conflict, Refused, Unreachable
from airflow_zernel.core.spec import Companion

NAMESPACES = Resource("v1", "Namespace", "namespaces", False)


class Objects:
    def __init__(self, client: Client, job: ManifestJob) -> None:
        self._client, self._job, self._namespace = client, job, job.namespace
        self._store = Store(client, job.namespace)

    async def check(self, companions: Sequence[Object], say: Say) -> None:
        """Have the cluster try everything out. All that this creates is a Namespace, which the record needs."""
        job, resource = self._job, await self._require(self._job.manifest.job)
        others = [(await self._require(item), ref, item) for ref, item in self._paired(companions)]
        needs = [(verb, resource) for verb in ("get", "list", "watch", "delete")]
        needs += [("list", PODS), ("watch", PODS), ("get", preflight.POD_LOGS), ("update", CONFIG_MAPS)]
        await preflight.require_permissions(self._client, self._namespace, needs)
        for other in others:
            await self._check_companion(*other)
        if job.manifest.keeps_name:
            say(f"The {job.title} keeps its name, so only one of it can exist in the namespace at a time.")
        try:
            with _as_bad_spec(job.manifest.job), suppress(Conflict):
                _warn(job, await self._create_job(resource, [], say, dry_run=True), say)
        except BadSpec:
            if not others:  # It may depend on them, as a TrainJob does on its runtime. Then only `start` can tell.
                raise

    async def create_companions(self, companions: Sequence[Object], owner: Object, say: Say) -> None:
        for ref, item in self._paired(companions):
            resource, (namespace, name) = await self._require(item), self._place(ref)
            body = self._companion(resource, ref, item)
            if resource.namespaced and namespace == self._namespace:
                body["metadata"]["ownerReferences"] = [*(body["metadata"].get("ownerReferences") or ()), owner]
            while not (found := await self._client.get(resource, namespace, name)):
                with _as_bad_spec(item), suppress(Conflict):
                    await self._client.create(resource, namespace, body)
            if not self._job.owns(found) and resource != NAMESPACES:
                say(_remark_on(found, item))

    async def create_job(self, owner: Object) -> None:
        resource = await self._require(self._job.manifest.job)
        while not (found := await self._client.get(resource, self._namespace, self._job.name)):
            with _as_bad_spec(self._job.manifest.job), suppress(Conflict):
                await self._create_job(resource, [owner], lambda warning: None)  # `check` has given the warnings.
                return
        if not self._job.owns(found):
            _wait_if_dying(found)
            raise Refused(
                f"There is a {self._job.title} in the namespace {self._namespace} already, which is not this task's. "
                "Delete it, or give each run's job its own name, with a template or with keep_name=False."
            )

    async def stop(self) -> None:
        """Of a job that has ended, only what still runs is deleted, so that the rest stays to be looked at."""
        resource, found = await self._find_job()
        if not (resource and found and self._job.owns(found)):
            return
        if self._job.kind.outcome(found):
            survivors = await self._live_pods(found)
            with suppress(Forbidden):  # Deleting the job does it too.
                if not (survivors and self._job.kind.replaces_pods):
                    for pod in survivors:
                        await self._delete(PODS, pod)
                    return
        await self._delete(resource, found)

    async def remove(self) -> None:
        """Raises `Unreachable` until the pods have stopped, since the next job may start once this returns."""
        resource, found = await self._find_job()
        if resource and found and self._job.owns(found):
            await self._delete(resource, found)
        if await self._live_pods(found):
            raise Unreachable(f"The pods of the {self._job.title} have not all stopped yet.")
        for ref in reversed(self._job.manifest.companions):
            resource = await discover(self._client, ref.api_version, ref.kind)
            found = await self._client.get(resource, *self._place(ref)) if resource else None
            if resource and found and await self._is_spare(ref, found):
                await self._delete(resource, found)

    async def _check_companion(self, resource: Resource, ref: Companion, item: Object) -> None:
        namespace, name = self._place(ref)
        if await self._client.get(resource, namespace, name):
            return
        with _as_bad_spec(item), suppress(Conflict):
            if resource == NAMESPACES:
                await self._client.create(resource, namespace, item)
                return
            await preflight.require_permissions(self._client, namespace, [("delete", resource)])
            await self._client.create(resource, namespace, self._companion(resource, ref, item), dry_run=True)

    async def _create_job(self, resource: Resource, owners: list[Object], say: Say, *, dry_run: bool = False) -> Object:
        async def create(*, with_deadline: bool) -> Object:
            body = self._job.body(time.time(), with_deadline=with_deadline)
            body["metadata"]["ownerReferences"] = [*(body["metadata"].get("ownerReferences") or ()), *owners]
            return await self._client.create(resource, self._namespace, body, dry_run=dry_run)

        try:
            return await create(with_deadline=True)
        except Rejected as error:
            if not ("unknown field" in str(error) and DEADLINE in str(error)):
                raise
        say(f"WARNING: this cluster's {resource.kind} has no {DEADLINE}, so only Airflow keeps its time limits.")
        return await create(with_deadline=False)

    async def _find_job(self) -> tuple[Resource | None, Object | None]:
        written = self._job.manifest.job
        resource = await discover(self._client, written["apiVersion"], written["kind"])
        found = await self._client.get(resource, self._namespace, self._job.name) if resource else None
        return resource, found

    async def _live_pods(self, named: Object | None) -> list[Object]:
        """`named` is the object that has the job's name now."""
        selectors = self._job.pod_selectors
        if self._job.kind.pods and named and not self._job.owns(named):
            selectors = selectors[:-1]  # The pods that go by that name are someone else's.
        pods = [pod for selector in selectors for pod in await self._client.list(PODS, self._namespace, selector)]
        return [pod for pod in pods if dig(pod, "status", "phase") not in ("Succeeded", "Failed")]

    async def _is_spare(self, ref: Companion, found: Object) -> bool:
        """Tasks that run one file share its objects. The first makes them, and the last deletes them."""
        record, labels = self._job.record, found["metadata"].get("labels", {})
        if labels.get(names.PART) != "companion":
            return False
        if not self._job.owns(found):
            maker = await self._store.read(labels[names.JOB])
            if not (maker and maker.removed and str(maker.generation) == labels[names.GENERATION]):
                return False
        unfinished = f"{names.PART}=record,!{names.EXPIRES},{names.JOB}!={record.slot}"
        for each in await self._client.list(CONFIG_MAPS, self._namespace, unfinished, only_metadata=True):
            other = await self._store.read(each["metadata"]["name"])
            if other and other.spec.manifest and ref in other.spec.manifest.companions and not ref.is_prefix:
                return False
        return True

    async def _delete(self, resource: Resource, item: Object) -> None:
        """That very object, and not one that has since taken its name."""
        metadata = item["metadata"]
        options = {"propagationPolicy": "Background", "preconditions": {"uid": metadata["uid"]}}
        with suppress(NotFound, Conflict):
            await self._client.call("DELETE", resource.path(metadata.get("namespace", ""), metadata["name"]), options)

    async def _require(self, item: Object) -> Resource:
        if resource := await discover(self._client, item["apiVersion"], item["kind"]):
            return resource
        raise BadSpec(
            f"manifest: this cluster has no {item['kind']} in {item['apiVersion']}. "
            "Install its CRD and controller, or mend apiVersion and kind."
        )

    def _paired(self, companions: Sequence[Object]) -> list[tuple[Companion, Object]]:
        pairs = zip(self._job.manifest.companions, companions, strict=True)
        return sorted(pairs, key=lambda pair: pair[0].kind != NAMESPACES.kind)

    def _place(self, ref: Companion) -> tuple[str, str]:
        return ref.namespace or self._namespace, ref.name + self._job.key * ref.is_prefix

    def _companion(self, resource: Resource, ref: Companion, item: Object) -> Object:
        body, (namespace, name) = copy.deepcopy(item), self._place(ref)
        body["metadata"].update(name=name, namespace=namespace if resource.namespaced else None)
        self._job.label(body)
        body["metadata"]["labels"][names.PART] = "companion"
        return body


@contextmanager
def _as_bad_spec(item: Object) -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if isinstance(error, Forbidden) or error.status == 401 or "exceeded quota" in str(error):
            raise
        if isinstance(error, NotFound):
            raise Refused(f"namespace: {error}. Create it, or name another.") from None
        if "does not support dry run" not in str(error):
            raise BadSpec(f"manifest: the cluster refuses the {item['kind']}: {error}") from None


def _warn(job: ManifestJob, admitted: Object, say: Say) -> None:
    is_held = dig(admitted, "spec", "schedulingGates") if job.kind is POD else is_suspended(admitted)
    if queues.KUEUE_QUEUE in admitted["metadata"]["labels"] and not is_held:
        say(
            f"WARNING: this cluster does not queue a {job.kind.name} in {job.namespace}, so the job will start at "
            "once, outside any quota. Is Kueue installed, with that kind among its integrations.frameworks?"
        )


def _wait_if_dying(found: Object) -> None:
    if "deletionTimestamp" in found["metadata"]:
        raise Unreachable(f"An earlier {found['kind']} {found['metadata']['name']} is still being deleted.")


def _remark_on(found: Object, wanted: Object) -> str:
    """An object that was there already. Another task's, with other data, would have this job train on that."""
    _wait_if_dying(found)
    what, maker = f"{found['kind']} {found['metadata']['name']}", dig(found, "metadata", "labels", names.JOB)
    if _data(found) == _data(wanted):
        return f"The {what} exists already, and is used as it is."
    if maker:
        raise Refused(
            f"The {what} exists already, for job {maker}, and has other data than this manifest gives it. "
            "Give it a name of its own in each task and run, with a template."
        )
    return f"WARNING: the {what} exists already, with other data than the manifest gives it, and is used as it is."


def _data(item: Object) -> Object:
    data = {key: value or "" for field in ("data", "binaryData") for key, value in _entries(item, field)}
    if item["kind"] == "Secret":
        data = {key: "".join(str(value).split()) for key, value in data.items()}
    texts = _entries(item, "stringData")
    return {**data, **{key: base64.b64encode(str(text or "").encode()).decode() for key, text in texts}}


def _entries(item: Object, field: str) -> list[tuple[str, object]]:
    return list(item[field].items()) if isinstance(item.get(field), dict) else []
