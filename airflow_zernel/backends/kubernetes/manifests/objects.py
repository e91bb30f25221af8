"""Requests about objects of any kind, which are known only by their `apiVersion` and `kind`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from airflow_zernel.backends.kubernetes.api.client import ApiClient, Forbidden, NotFound, Rejected
from airflow_zernel.backends.kubernetes.api.discovery import discover
from airflow_zernel.backends.kubernetes.api.resources import Object, Resource, unix_time
from airflow_zernel.core.errors import BadSpec, Refused, Unreachable


async def resource_of(client: ApiClient, item: Object) -> Resource:
    if resource := await discover(client, item["apiVersion"], item["kind"]):
        return resource
    raise BadSpec(
        f"manifest: this cluster has no {item['kind']} in {item['apiVersion']}. "
        "Install its CRD and controller, or fix apiVersion and kind."
    )


def path_of(resource: Resource, found: Object) -> str:
    return resource.path(found["metadata"].get("namespace", ""), found["metadata"]["name"])


async def delete_if_unchanged(client: ApiClient, resource: Resource, found: Object) -> None:
    """Delete the object, or raise `Conflict` if it has changed since it was read."""
    metadata = found["metadata"]
    await client.delete(resource, metadata.get("namespace", ""), metadata["name"], revision=metadata["resourceVersion"])


def raise_if_being_deleted(found: Object, timeout: float) -> None:
    """Raise `Unreachable`, so that the caller tries again, or `Refused` once the deletion has taken too long."""
    metadata = found["metadata"]
    if since := unix_time(metadata.get("deletionTimestamp")):
        said = f"An earlier {found['kind']} {metadata['name']} is still being deleted."
        if time.time() < since + timeout:
            raise Unreachable(said)
        holders = ", ".join(metadata.get("finalizers") or ["its node"])
        raise Refused(f"{said} It has been held by {holders} for longer than start_timeout. Delete what still uses it.")


@contextmanager
def as_bad_spec(item: Object) -> Iterator[None]:
    """Turn a refusal to create `item` into `BadSpec`, unless a retry may help, as with a quota or a permission."""
    try:
        yield
    except Rejected as error:
        if isinstance(error, Forbidden) or error.status == 401 or error.is_over_quota:
            raise
        if isinstance(error, NotFound) and str(error).startswith("namespaces "):
            raise Refused(f"namespace: {error}. Create it, or name another.") from None
        if not error.forbids_dry_run:
            raise BadSpec(f"manifest: the cluster refuses the {item['kind']}: {error}") from None
