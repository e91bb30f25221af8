"""Find out, before anything is created, whether the cluster will take a job and let us see it to its end."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress

from airflow_zernel.backends.kubernetes import queues
from airflow_zernel.backends.kubernetes.api.client import Client, Forbidden, NotFound, Rejected
from airflow_zernel.backends.kubernetes.api.resources import (
    ACCESS_REVIEWS,
    CONFIG_MAPS,
    JOBS,
    POD_GROUPS,
    PODS,
    PYTORCH_JOBS,
    TRAIN_JOBS,
    VOLCANO_QUEUES,
    Object,
    Resource,
)
from airflow_zernel.backends.kubernetes.building.kinds import Kind
from airflow_zernel.core.errors import BadSpec, Conflict, Refused
from airflow_zernel.core.log import Log

POD_LOGS = Resource("v1", "Pod", "pods/log")


async def check(client: Client, kind: Kind, log: Log) -> None:
    if not await is_served(client, kind.resource):
        raise BadSpec(await _alternatives(client, kind))
    await require_permissions(client, kind.options.namespace, _needs(kind))
    await kind.inspect(client)
    admitted = await _rehearse(client, kind, log)
    if kind.options.kueue_queue:
        await _check_kueue(client, kind, admitted, log)
    if kind.options.volcano_queue:
        await _check_volcano(client, kind)
    if priority := kind.options.priority_class:
        await queues.require_priority(client, priority, under_kueue=bool(kind.options.kueue_queue))


async def is_served(client: Client, resource: Resource) -> bool:
    with suppress(NotFound):
        served = await client.call("GET", resource.root)
        return any(each["name"] == resource.plural for each in served["resources"])
    return False


async def _alternatives(client: Client, kind: Kind) -> str:
    others = [f"kind={JOBS.kind!r}, which needs no operator"]
    for resource, extra in ((PYTORCH_JOBS, ""), (TRAIN_JOBS, " with runtime=")):
        if resource != kind.resource:
            has_it = "this cluster has" if await is_served(client, resource) else "this cluster lacks too"
            others.append(f"kind={resource.kind!r}{extra}, which {has_it}")
    return (
        f"kind: this cluster has no {kind.resource.kind} (the CRD {kind.resource}). "
        f"Install {kind.controller}, or use {', or '.join(others)}."
    )


def _needs(kind: Kind) -> Iterator[tuple[str, Resource]]:
    """Those whose lack would show too late: after something has been created, or when the job must stop."""
    yield from ((verb, kind.resource) for verb in ("get", "list", "watch", "delete"))
    yield from (("list", PODS), ("watch", PODS), ("get", POD_LOGS))
    yield from ((verb, CONFIG_MAPS) for verb in ("list", "update", "delete"))
    yield from ((verb, resource) for resource in kind.companions for verb in ("create", "delete"))
    if kind.options.volcano_queue and kind.resource != TRAIN_JOBS:
        yield "create", POD_GROUPS


async def require_permissions(client: Client, namespace: str, needs: Iterable[tuple[str, Resource]]) -> None:
    """Name every verb that is missing, and not only the first."""

    async def lacks(verb: str, resource: Resource) -> str | None:
        plural, _, subresource = resource.plural.partition("/")
        asked = {"namespace": namespace, "verb": verb, "group": resource.group, "resource": plural}
        review = ACCESS_REVIEWS.new({}, spec={"resourceAttributes": {**asked, "subresource": subresource}})
        with suppress(Forbidden):
            if not (await client.create(ACCESS_REVIEWS, namespace, review))["status"]["allowed"]:
                return f"{verb} {resource}"
        return None

    if missing := list(filter(None, await asyncio.gather(*(lacks(*need) for need in needs)))):
        raise Refused(
            f"The connection's user may not {', '.join(missing)} in the namespace {namespace}. "
            "Grant that in a Role; docs/kubernetes.md has the least one that works."
        )


async def _rehearse(client: Client, kind: Kind, log: Log) -> Object | None:
    """The job as it would be stored, after the cluster's validation and its webhooks."""
    namespace = kind.options.namespace
    try:
        return await client.create(kind.resource, namespace, kind.job((), log), dry_run=True)
    except Conflict:
        return None
    except Forbidden:
        raise
    except NotFound as error:
        raise BadSpec(f"namespace: {error}. Create it, or name another.") from None
    except Rejected as error:
        if "does not support dry run" in str(error):
            return None
        if error.status == 401 or "exceeded quota" in str(error):
            raise
        where = "pod_template and the target's other options" if kind.options.pod_template else "the target's options"
        raise BadSpec(f"The cluster refuses the {kind.resource.kind}: {error}\nCheck {where}.") from None


async def _check_kueue(client: Client, kind: Kind, admitted: Object | None, log: Log) -> None:
    options = kind.options
    if admitted and not queues.is_suspended(admitted):
        log.warning(
            f"kueue_queue: this cluster does not queue a {kind.resource.kind} in {options.namespace}, so the "
            "job starts at once, outside any quota. Is Kueue installed, with that kind in its integrations.frameworks?"
        )
        return
    local = await queues.kueue_resource(client, "LocalQueue", "localqueues")
    await queues.require(client, local, options.namespace, "kueue_queue", options.kueue_queue)


async def _check_volcano(client: Client, kind: Kind) -> None:
    if not await is_served(client, POD_GROUPS):
        raise BadSpec(f"volcano_queue: this cluster has no Volcano (the CRD {POD_GROUPS}).")
    await queues.require(client, VOLCANO_QUEUES, kind.options.namespace, "volcano_queue", kind.options.volcano_queue)
