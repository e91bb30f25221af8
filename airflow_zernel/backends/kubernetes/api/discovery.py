"""Ask an API server which kinds it serves, and what the connection's user may do with them."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress

from airflow_zernel.backends.kubernetes.api.client import GRANT_ADVICE, ApiClient, NotFound, Rejected
from airflow_zernel.backends.kubernetes.api.resources import ACCESS_REVIEWS, Resource
from airflow_zernel.core.errors import Refused


async def discover(client: ApiClient, api_version: str, kind: str) -> Resource | None:
    """Return the resource of a kind, or None if the cluster does not serve it."""
    try:
        served = await client.call("GET", Resource(api_version, kind, "").root)
    except NotFound:
        return None
    whole = (each for each in served.get("resources", ()) if each["kind"] == kind and "/" not in each["name"])
    return next((Resource(api_version, kind, each["name"], each["namespaced"]) for each in whole), None)


async def is_served(client: ApiClient, resource: Resource) -> bool:
    return await discover(client, resource.api_version, resource.kind) is not None


async def require_permissions(client: ApiClient, namespace: str, needs: Iterable[tuple[str, Resource]]) -> None:
    """Raise `Refused` with every verb that is missing, and not only the first."""

    async def lacks(verb: str, resource: Resource) -> str | None:
        plural, _, subresource = resource.plural.partition("/")
        asked = {"namespace": namespace, "verb": verb, "group": resource.group, "resource": plural}
        review = ACCESS_REVIEWS.new({}, spec={"resourceAttributes": {**asked, "subresource": subresource}})
        with suppress(Rejected):  # A policy for all objects may deny the review too.
            if not (await client.create(ACCESS_REVIEWS, namespace, review))["status"]["allowed"]:
                return f"{verb} {resource}"
        return None

    if missing := list(filter(None, await asyncio.gather(*(lacks(*need) for need in needs)))):
        raise Refused(
            f"The connection's user may not {', '.join(missing)} in the namespace {namespace}. {GRANT_ADVICE}"
        )
