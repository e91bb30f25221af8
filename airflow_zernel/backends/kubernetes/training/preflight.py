"""Find out, before anything is created, whether the cluster will take a job and let us see it to its end."""

from __future__ import annotations

from collections.abc import Iterator

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Forbidden, NotFound, Rejected
from airflow_zernel.backends.kubernetes.api.discovery import is_served, require_permissions
from airflow_zernel.backends.kubernetes.api.resources import (
    CONFIG_MAPS,
    JOBS,
    POD_GROUPS,
    POD_LOGS,
    PODS,
    PYTORCH_JOBS,
    TRAIN_JOBS,
    VOLCANO_QUEUES,
    Object,
    Resource,
)
from airflow_zernel.backends.kubernetes.common import queues
from airflow_zernel.backends.kubernetes.training.building.builders import JobBuilder
from airflow_zernel.backends.kubernetes.training.priority import require_named, require_priority
from airflow_zernel.core.errors import BadSpec, Conflict
from airflow_zernel.core.log import Log


async def check(client: ApiClient, builder: JobBuilder, log: Log) -> None:
    if not await is_served(client, builder.resource):
        raise BadSpec(await _alternatives(client, builder))
    await require_permissions(client, builder.options.namespace, _needs(builder))
    await builder.inspect(client)
    admitted = await _dry_run(client, builder, log)
    queues.require_local(admitted)
    if builder.options.kueue_queue:
        await _check_kueue(client, builder, admitted, log)
    if builder.options.volcano_queue:
        await _check_volcano(client, builder)
    if priority := builder.options.priority_class:
        await require_priority(client, priority, under_kueue=bool(builder.options.kueue_queue))


async def _alternatives(client: ApiClient, builder: JobBuilder) -> str:
    others = [f"kind={JOBS.kind!r}, which needs no operator"]
    for resource, extra in ((PYTORCH_JOBS, ""), (TRAIN_JOBS, " with runtime=")):
        if resource != builder.resource:
            has_it = "this cluster has" if await is_served(client, resource) else "this cluster does not have either"
            others.append(f"kind={resource.kind!r}{extra}, which {has_it}")
    return (
        f"kind: this cluster has no {builder.resource.kind} (the CRD {builder.resource}). "
        f"Install {builder.controller}, or use {', or '.join(others)}."
    )


def _needs(builder: JobBuilder) -> Iterator[tuple[str, Resource]]:
    """Yield the permissions whose lack would show too late: after something is created, or when the job must stop."""
    yield from ((verb, builder.resource) for verb in ("get", "list", "watch", "delete"))
    yield from (("list", PODS), ("watch", PODS), ("get", POD_LOGS))
    yield from ((verb, CONFIG_MAPS) for verb in ("list", "update", "delete"))
    yield from ((verb, resource) for resource in builder.side_resources for verb in ("create", "delete"))
    if builder.options.volcano_queue and builder.resource != TRAIN_JOBS:
        yield "create", POD_GROUPS


async def _dry_run(client: ApiClient, builder: JobBuilder, log: Log) -> Object | None:
    """Return the job as it would be stored, after the cluster's validation and its webhooks."""
    namespace = builder.options.namespace
    try:
        return await client.create(builder.resource, namespace, builder.job((), log), dry_run=True)
    except Conflict:
        return None
    except Forbidden:
        raise
    except NotFound as error:
        raise BadSpec(f"namespace: {error}. Create it, or name another.") from None
    except Rejected as error:
        if error.forbids_dry_run:
            return None
        if error.status == 401 or error.is_over_quota:
            raise
        where = (
            "pod_template and the target's other options" if builder.options.pod_template else "the target's options"
        )
        raise BadSpec(f"The cluster refuses the {builder.resource.kind}: {error}\nCheck {where}.") from None


async def _check_kueue(client: ApiClient, builder: JobBuilder, admitted: Object | None, log: Log) -> None:
    options = builder.options
    if admitted and not queues.is_suspended(admitted):
        log.warning(f"kueue_queue: {queues.unqueued_warning(builder.resource.kind, options.namespace)}")
        return
    local = await queues.kueue_resource(client, "LocalQueue", "localqueues")
    await require_named(client, local, options.namespace, "kueue_queue", options.kueue_queue)


async def _check_volcano(client: ApiClient, builder: JobBuilder) -> None:
    if not await is_served(client, POD_GROUPS):
        raise BadSpec(f"volcano_queue: this cluster has no Volcano (the CRD {POD_GROUPS}).")
    await require_named(
        client, VOLCANO_QUEUES, builder.options.namespace, "volcano_queue", builder.options.volcano_queue
    )
