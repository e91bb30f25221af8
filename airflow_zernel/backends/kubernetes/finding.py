"""Find a slot's job objects and pods by their labels and names, without its record."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Forbidden, NotFound
from airflow_zernel.backends.kubernetes.api.discovery import discover
from airflow_zernel.backends.kubernetes.api.resources import (
    PODS,
    Object,
    Resource,
    is_deleted,
)
from airflow_zernel.backends.kubernetes.common import names, stopping
from airflow_zernel.backends.kubernetes.common.pods import is_alive, overdue_stop
from airflow_zernel.backends.kubernetes.manifests.kinds import KINDS, KindRules, rules_for
from airflow_zernel.backends.kubernetes.training.strategy import BUILDERS
from airflow_zernel.core.errors import Conflict
from airflow_zernel.core.facts import Found
from airflow_zernel.core.record import Record

TRAINING_RESOURCES = [builder.resource for builder in BUILDERS.values()]


class _FoundJob(NamedTuple):
    resource: Resource
    rules: KindRules
    item: Object

    @property
    def generation(self) -> int:
        return int(self.item["metadata"]["labels"][names.GENERATION])


class SlotSearch:
    """One search of a namespace. It takes four requests if the slot is empty and the draft is a Job or a PyTorchJob."""

    def __init__(self, client: ApiClient, namespace: str, slot: str, draft: Record | None) -> None:
        self._client, self._namespace, self._slot, self._draft = client, namespace, slot, draft
        self._selector = f"{names.JOB}={slot},{names.GENERATION}"
        self._manifest = draft.spec.manifest if draft else None
        self._custom_kind = self._manifest.custom_kind if self._manifest else None

    async def run(self) -> list[Found]:
        if names.label_value(self._slot) != self._slot:  # A person may have typed it, and it becomes a selector.
            return []
        # Job objects come first: if one goes between two requests, its pods are still seen.
        jobs = [job for found in await asyncio.gather(*map(self._jobs, TRAINING_RESOURCES)) for job in found]
        if self._manifest:
            jobs += await self._jobs_of_other_kinds([(self._manifest.job["apiVersion"], self._manifest.job["kind"])])
        labelled = await self._client.list(PODS, self._namespace, self._selector)
        jobs += await self._jobs_of_other_kinds(filter(None, map(_kind_of_job, labelled)))
        jobs = list({job.item["metadata"]["uid"]: job for job in jobs}.values())

        pods = [(int(pod["metadata"]["labels"][names.GENERATION]), pod) for pod in labelled]
        pods += await self._unlabelled_pods(jobs)
        in_use = {generation for generation, pod in pods if is_alive(pod) and not is_deleted(pod)}
        return [*(self._found_job(job, in_use) for job in jobs), *(self._found_pod(*each) for each in pods)]

    async def _jobs(self, resource: Resource) -> list[_FoundJob]:
        rules = rules_for(resource.new({}), self._custom_kind)
        with suppress(NotFound, Forbidden):  # The cluster lacks the kind, or the Role leaves it out as unused.
            if rules and resource != PODS:
                items = await self._client.list(resource, self._namespace, self._selector)
                return [_FoundJob(resource, rules, item) for item in items]
        return []

    async def _jobs_of_other_kinds(self, kinds: Iterable[tuple[str, str]]) -> list[_FoundJob]:
        others = set(kinds) - {(each.api_version, each.kind) for each in (*TRAINING_RESOURCES, PODS)}
        resources = [await discover(self._client, api_version, kind) for api_version, kind in others]
        return [job for resource in resources if resource for job in await self._jobs(resource)]

    async def _unlabelled_pods(self, jobs: list[_FoundJob]) -> list[tuple[int, Object]]:
        """Return, with their generations, the pods that have only their controller's label, as under Trainer 2.0."""
        selectors = {rules.pods for rules in (self._rules_of_draft(), *(job.rules for job in jobs)) if rules}
        generations = {job.item["metadata"]["name"]: job.generation for job in jobs}
        kept_name = self._manifest.name if self._manifest and self._manifest.keeps_name else None
        found = []
        for selector in filter(None, selectors):
            label, of_any_job = names.name_label(selector)
            for pod in await self._client.list(PODS, self._namespace, of_any_job):
                labels = pod["metadata"]["labels"]
                generation = generations.get(labels[label]) or names.generation_in(labels[label], self._slot)
                # Nothing tells whose the pods of a kept name are once their job is gone. They are only waited for.
                if names.JOB not in labels and (generation or (labels[label] == kept_name and is_deleted(pod))):
                    found.append((generation or 0, pod))
        return found

    def _rules_of_draft(self) -> KindRules | None:
        if self._manifest:
            return rules_for(self._manifest.job, self._custom_kind)
        return KINDS.get(self._draft.target.get("kind", "")) if self._draft else None

    def _found_job(self, job: _FoundJob, generations_in_use: set[int]) -> Found:
        """A job that has ended or is deleted still counts while it has running pods, since its stop ends those."""
        name, uid = job.item["metadata"]["name"], job.item["metadata"]["uid"]
        may_run = job.generation in generations_in_use or not (is_deleted(job.item) or job.rules.outcome(job.item))
        stop = partial(stopping.delete_job, self._client, job.resource, self._namespace, name, uid)
        return Found(job.generation, f"{job.resource.kind} {name}", may_run, stop)

    def _found_pod(self, generation: int, pod: Object) -> Found:
        return Found(generation, _describe(pod), is_alive(pod), partial(self._stop_pod, pod))

    async def _stop_pod(self, pod: Object) -> None:
        metadata = pod["metadata"]
        if is_deleted(pod):
            return
        if is_alive(pod) and (jobset := metadata["labels"].get(names.JOBSET_NAME)):
            await stopping.stop_jobs_of_jobset(self._client, self._namespace, jobset)
        try:
            with suppress(Conflict):
                await self._client.delete(PODS, self._namespace, metadata["name"], uid=metadata["uid"])
        except Forbidden:
            if is_alive(pod) and not _controller(pod):  # Otherwise it goes with its job object.
                raise


def _controller(pod: Object) -> Object | None:
    return next((owner for owner in pod["metadata"].get("ownerReferences", ()) if owner.get("controller")), None)


def _kind_of_job(pod: Object) -> tuple[str, str] | None:
    """Return the `apiVersion` and `kind` of the pod's job, which may be another than the draft's."""
    if names.JOBSET_NAME in pod["metadata"]["labels"]:
        return "jobset.x-k8s.io/v1alpha2", "JobSet"
    owner = _controller(pod)
    return (owner["apiVersion"], owner["kind"]) if owner else None


def _describe(pod: Object) -> str:
    problem = overdue_stop(pod)
    return f"pod {pod['metadata']['name']}" + (f" (it was deleted, but {problem})" if problem else "")
