"""Follow a job that something else started, by its own status alone."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncGenerator
from typing import Literal

from airflow_zernel.backends.kubernetes.api.client import ApiClient
from airflow_zernel.backends.kubernetes.api.discovery import discover
from airflow_zernel.backends.kubernetes.api.informer import Query, observe
from airflow_zernel.backends.kubernetes.api.resources import Object, Resource, condition, dig
from airflow_zernel.backends.kubernetes.backend import KubernetesBackend
from airflow_zernel.backends.kubernetes.common.queues import is_suspended
from airflow_zernel.backends.kubernetes.manifests.kinds import KINDS, KindRules
from airflow_zernel.core.backoff import retry_until_reachable
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.log import NoLog

ExternalState = Literal["absent", "queued", "starting", "running", "succeeded", "failed"]
# The fields in which the kinds that have no Running condition say so, or count their running pods.
RUNNING = ("phase", "state.phase", "jobDeploymentStatus", "applicationState.state")
GROUPS = ("replicatedJobsStatus", "jobsStatus")


async def watch_object(
    backend: KubernetesBackend, kind: str, name: str
) -> AsyncGenerator[tuple[ExternalState, str], None]:
    """Yield the job's state and the reason for it, at once and on each change. An outage only delays that."""
    rules = next((rules for known, rules in KINDS.items() if known.lower() == kind.lower()), None)
    if not rules:
        raise BadSpec(f"job: {kind!r} is not a kind of job that the provider knows. It knows {', '.join(KINDS)}.")
    resource = await retry_until_reachable(lambda: _served(backend.client, rules), NoLog(), math.inf)
    query, changed, last = Query(resource, backend.namespace, "", _own_name), asyncio.Event(), None
    ended: Object | None = None  # A job with a time to live can end and go between two looks.
    async with observe(backend.credentials, query, name, changed.set, keep_deleted=True) as view:
        while True:
            changed.clear()
            ended = next(filter(rules.outcome, reversed(view.take_deleted())), ended)
            if not view.outage() and view.is_synced:
                now = _state(rules, next(iter(view.live.values()), ended))
                if now != last:
                    yield (last := now)
            await changed.wait()


def _own_name(item: Object) -> str:
    return str(item["metadata"]["name"])


async def _served(client: ApiClient, kind: KindRules) -> Resource:
    for version in kind.versions:
        if resource := await discover(client, f"{kind.group}/{version}".lstrip("/"), kind.name):
            return resource
    raise BadSpec(f"job: this cluster has no {kind.name} of {kind.group}. Is its CRD installed?")


def _state(kind: KindRules, job: Object | None) -> tuple[ExternalState, str]:
    if job is None:
        return "absent", ""
    if outcome := kind.outcome(job):
        return outcome.state, outcome.text
    if is_suspended(job):
        return "queued", f"The {kind.name} is suspended."
    status = job.get("status", {})
    is_running = (
        condition(job, "Running")
        or any(str(dig(status, *field.split("."))).lower() == "running" for field in RUNNING)
        or any(group.get("ready") for group in (status, *(each for field in GROUPS for each in status.get(field, ()))))
    )
    return "running" if is_running else "starting", ""
