"""Requests about objects of any kind, which are known only by their `apiVersion` and `kind`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from airflow_zernel.backends.kubernetes.api.client import Client, Forbidden, NotFound, Rejected
from airflow_zernel.backends.kubernetes.api.resources import Object, Resource
from airflow_zernel.backends.kubernetes.manifests.members import seconds
from airflow_zernel.core.errors import BadSpec, Refused, Unreachable


async def discover(client: Client, api_version: str, kind: str) -> Resource | None:
    """None if the cluster does not serve it."""
    try:
        served = await client.call("GET", Resource(api_version, kind, "").root)
    except NotFound:
        return None
    whole = (each for each in served.get("resources", ()) if each["kind"] == kind and "/" not in each["name"])
    return next((Resource(api_version, kind, each["name"], each["namespaced"]) for each in whole), None)


async def resource_of(client: Client, item: Object) -> Resource:
    if resource := await discover(client, item["apiVersion"], item["kind"]):
        return resource
    raise BadSpec(
        f"manifest: this cluster has no {item['kind']} in {item['apiVersion']}. "
        "Install its CRD and controller, or mend apiVersion and kind."
    )


def path_of(resource: Resource, found: Object) -> str:
    return resource.path(found["metadata"].get("namespace", ""), found["metadata"]["name"])


async def delete(client: Client, resource: Resource, found: Object, *, if_same: str = "uid") -> None:
    """Raises `Conflict` if that field of its metadata has changed: by default, if another object has its name now."""
    options = {"propagationPolicy": "Background", "preconditions": {if_same: found["metadata"][if_same]}}
    with suppress(NotFound):
        await client.call("DELETE", path_of(resource, found), options)


def wait_if_dying(found: Object, patience: float) -> None:
    """Raises `Unreachable`, so that the caller is called again, until a finalizer has held the object too long."""
    metadata = found["metadata"]
    if since := seconds(metadata.get("deletionTimestamp")):
        said = f"An earlier {found['kind']} {metadata['name']} is still being deleted."
        if time.time() < since + patience:
            raise Unreachable(said)
        holders = ", ".join(metadata.get("finalizers") or ["its node"])
        raise Refused(f"{said} It has been held by {holders} for longer than start_timeout. Delete what still uses it.")


@contextmanager
def as_bad_spec(item: Object) -> Iterator[None]:
    """For the creation of `item`. What a retry may get past, such as a quota or a lost permission, stays as it is."""
    try:
        yield
    except Rejected as error:
        if isinstance(error, Forbidden) or error.status == 401 or "exceeded quota" in str(error):
            raise
        if isinstance(error, NotFound) and str(error).startswith("namespaces "):
            raise Refused(f"namespace: {error}. Create it, or name another.") from None
        if "does not support dry run" not in str(error):
            raise BadSpec(f"manifest: the cluster refuses the {item['kind']}: {error}") from None
