"""Looks up the values that `secrets` refers to. Only the references are ever stored."""

from __future__ import annotations

import json
from collections.abc import Mapping

from airflow.sdk import BaseHook, Connection, Variable
from airflow.sdk.log import mask_secret

from airflow_zernel.bridge.connections import lookups
from airflow_zernel.bridge.versions import AirflowNotFoundException
from airflow_zernel.core.errors import BadSpec

CONNECTION_FIELDS = ("password", "login", "host", "port", "schema")


def resolve(references: Mapping[str, str]) -> dict[str, str]:
    """Return the values by name, and hide them in logs. `k8s:` references are left to the kubelet."""
    values = {}
    for name, reference in references.items():
        source, _, path = reference.partition(":")
        if source != "k8s":
            values[name] = _variable(name, path) if source == "var" else _connection_field(name, path)
            mask_secret(values[name])
    return values


def connection(argument: str, conn_id: str) -> Connection:
    try:
        return BaseHook.get_connection(conn_id)
    except AirflowNotFoundException:
        message = f"{argument}: there is no connection {conn_id!r}. Add it, or name another."
        raise lookups.missing_connection(conn_id, message) from None


def _variable(name: str, key: str) -> str:
    value = Variable.get(key, default=None)
    if value is None:
        message = f"secrets[{name!r}]: there is no Variable {key!r}. Add it, or name another."
        raise lookups.missing_variable(key, message)
    return str(value)


def _connection_field(name: str, path: str) -> str:
    conn_id, _, field = path.rpartition("/")
    found = connection(f"secrets[{name!r}]", conn_id)
    fields = {**found.extra_dejson, **{key: getattr(found, key) for key in CONNECTION_FIELDS if getattr(found, key)}}
    if field not in fields:
        raise BadSpec(f"secrets[{name!r}]: connection {conn_id!r} has no {field!r}. It has: {', '.join(fields)}.")
    return fields[field] if isinstance(fields[field], str) else json.dumps(fields[field])
