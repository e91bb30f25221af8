"""The backend's interface, on one namespace of one cluster."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import replace
from typing import Any

import yaml

from airflow_zernel.backends.kubernetes import names, preflight, queues, shipping
from airflow_zernel.backends.kubernetes.api.client import Client
from airflow_zernel.backends.kubernetes.api.credentials import Credentials
from airflow_zernel.backends.kubernetes.api.informer import connect, disconnect
from airflow_zernel.backends.kubernetes.api.resources import (
    CONFIG_MAPS,
    POD_GROUPS,
    SECRETS,
    SERVICES,
    Object,
    reference,
)
from airflow_zernel.backends.kubernetes.building import pod
from airflow_zernel.backends.kubernetes.building.kinds import IndexedJob, Kind, PyTorchJob
from airflow_zernel.backends.kubernetes.building.merge import merge
from airflow_zernel.backends.kubernetes.building.options import Options
from airflow_zernel.backends.kubernetes.building.profile import read_profile
from airflow_zernel.backends.kubernetes.building.trainjob import TrainJob
from airflow_zernel.backends.kubernetes.common.stopping import delete_job
from airflow_zernel.backends.kubernetes.finding import SlotSearch
from airflow_zernel.backends.kubernetes.store import Store
from airflow_zernel.backends.kubernetes.watching.watch import Watch
from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.core.facts import Found, Lines, Snapshot
from airflow_zernel.core.log import Log, NoLog, WarningList
from airflow_zernel.core.record import Record
from airflow_zernel.core.shipping.bundle import Bundle

KINDS: dict[str, type[Kind]] = {"Job": IndexedJob, "PyTorchJob": PyTorchJob, "TrainJob": TrainJob}
# A part of a plan that is longer than this is shown as "the same again" when it repeats, as Master's and Workers' do.
WORTH_AN_ALIAS = 200


def kind_of(record: Record) -> Kind:
    """A job keeps the target that it was submitted with, whatever the DAG says by now."""
    options = Options.from_arguments(record.target)
    if options.kind not in KINDS:
        raise BadSpec(
            f"kind: should be one of {', '.join(KINDS)} (got {options.kind!r}). ZernelManifestOperator runs others."
        )
    return KINDS[options.kind](options, record)


class KubernetesBackend:
    code_limit = shipping.CODE_LIMIT

    def __init__(self, credentials: Credentials, options: Options) -> None:
        self.credentials, self.namespace, self._options = credentials, options.namespace, options
        self._connected: Client | None = None
        self._checked: Kind | None = None

    @property
    def target(self) -> dict[str, Any]:
        return self._options.as_target()

    @property
    def lost_after(self) -> float:
        return self._options.lost_after

    @property
    def client(self) -> Client:
        if self._connected is None:
            self._connected = connect(self.credentials)
        return self._connected

    @property
    def records(self) -> Store:
        return Store(self.client, self.namespace)

    async def close(self) -> None:
        client, self._connected = self._connected, None
        if client:
            await disconnect(client)

    def plan(self, record: Record) -> str:
        kind = self._kind(record)
        notes = ["The volume zernel-input holds the agent, its plan and the secrets. The code's ConfigMaps are added."]
        if kind.options.profile and not kind.is_inspected:
            notes.append(f"The profile {kind.options.profile} is read from the cluster, and laid under this pod.")
        if isinstance(kind, TrainJob) and not kind.is_inspected:
            notes.append("This is for Trainer 2.3 and a cluster runtime. What is submitted suits what the cluster has.")
        log = WarningList()
        objects = filter(None, (kind.job((), log), kind.service(), kind.pod_group()))
        if not kind.is_inspected:  # or `check` has given them already
            notes += [f"WARNING: {warning}" for warning in log.warnings]
        placed = [{**each, "metadata": {**each["metadata"], "namespace": self.namespace}} for each in objects]
        return "".join(f"# {note}\n" for note in notes) + yaml.dump_all(placed, Dumper=_Dumper, sort_keys=False)

    async def check(self, record: Record, log: Log) -> None:
        kind = await self._with_profile(record)
        await preflight.check(self.client, kind, log)
        self._checked = kind

    async def stage(self, record: Record, bundle: Bundle | None, log: Log) -> None:
        """The agent goes with each generation's plan, which only the same version of it can read."""
        await self.records.prune(record.task.deployment)
        if bundle and (owner := await self.records.owner(record)):
            await shipping.upload(self.client, self.namespace, record, bundle, owner)

    async def place(self, record: Record) -> list[str] | None:
        return []

    async def start(self, record: Record, secrets: Mapping[str, str], token: str) -> None:
        client, kind = self.client, self._kind(record)
        owner = await self.records.owner(record)
        if not owner:
            return
        if not kind.is_inspected:
            kind = await self._with_profile(record)
            await kind.inspect(client)
        chunks = await shipping.staged_chunks(client, self.namespace, record)
        plan = pod.node_plan(kind.options, record, chunks, node=kind.node_variable, leader=kind.leader)
        for resource, body in (
            (CONFIG_MAPS, await asyncio.to_thread(shipping.plan_object, record, plan, kind.options.kind)),
            (SECRETS, shipping.secret_object(record, secrets, token)),
            (SERVICES, kind.service()),
            (kind.resource, kind.job(chunks, NoLog())),
        ):
            if body:
                await client.ensure(resource, self.namespace, _owned(body, owner))
        if (group := kind.pod_group()) and (job := await client.get(kind.resource, self.namespace, kind.name)):
            # A training operator that is set up for Volcano follows only a group that its job controls.
            await client.ensure(POD_GROUPS, self.namespace, _owned(group, reference(job, controller=True)))
        if not await self.records.owner(record):
            # It was stopped meanwhile, perhaps by someone who found nothing to delete yet.
            await self.stop(record)

    async def watch(self, record: Record) -> AsyncGenerator[Snapshot | Lines, None]:
        async with aclosing(Watch(self.credentials, self.client, kind_of(record)).run()) as facts:
            async for fact in facts:
                yield replace(fact, has_room=True) if record.hosts is None and isinstance(fact, Snapshot) else fact

    async def snapshot(self, record: Record, *, with_progress: bool = False) -> Snapshot:
        async with aclosing(self.watch(record)) as facts:
            return await anext(fact async for fact in facts if isinstance(fact, Snapshot))

    async def find(self, slot: str, draft: Record | None = None) -> list[Found]:
        return await SlotSearch(self.client, self.namespace, slot, draft).run()

    async def stop(self, record: Record) -> None:
        """Pods keep what they have mounted, and a worker that is being killed may get no further than this."""
        await self._remove_generation(record.name, record.target["kind"])

    async def remove(self, record: Record, *, keep_code: bool = False) -> None:
        which = ("plan",) if keep_code else ("plan", "code")
        found = await shipping.parts(self.client, self.namespace, record, *which)
        parts = {
            each["name"]: each["labels"].get(shipping.KIND) for each in found if _generation(each) <= record.generation
        }
        await asyncio.gather(
            *(
                self._remove_generation(name, kind) if kind else self.client.delete(CONFIG_MAPS, self.namespace, name)
                for name, kind in {record.name: record.target["kind"], **parts}.items()
            )
        )

    async def set_priority(self, slot: str, priority_class: str) -> None:
        record = await self.records.read(slot)
        kind = kind_of(record) if record and not record.verdict else None
        if not (kind and (job := await self.client.get(kind.resource, self.namespace, kind.name))):
            raise Refused(f"There is no waiting job {slot} in the namespace {self.namespace}.")
        await queues.set_priority(self.client, kind.resource, job, priority_class)

    def pod_selector(self, record: Record) -> str:
        return kind_of(record).pod_selector

    def _kind(self, record: Record) -> Kind:
        """With what `check` has learnt of the cluster, so that what is shown and started is what was checked."""
        if not self._checked or self._checked.record.target != record.target:
            return kind_of(record)
        kind = copy.copy(self._checked)
        kind.record = record
        return kind

    async def _with_profile(self, record: Record) -> Kind:
        kind = kind_of(record)
        if kind.options.profile:
            base = await read_profile(self.client, self.namespace, kind.options.profile)
            kind.options = kind.options.replace(pod_template=merge(base, kind.options.pod_template))
        return kind

    async def _remove_generation(self, name: str, kind_name: str) -> None:
        kind = KINDS[kind_name]
        await asyncio.gather(
            delete_job(self.client, kind.resource, self.namespace, kind.object_name(name)),
            *(self.client.delete(resource, self.namespace, name) for resource in kind.companions),
        )
        await self.client.delete(CONFIG_MAPS, self.namespace, name)


def _owned(body: Object, owner: Object) -> Object:
    return {**body, "metadata": {**body["metadata"], "ownerReferences": [owner]}}


def _generation(metadata: Object) -> int:
    return int(metadata["labels"][names.GENERATION])


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return not (isinstance(data, dict | list) and len(str(data)) > WORTH_AN_ALIAS)
