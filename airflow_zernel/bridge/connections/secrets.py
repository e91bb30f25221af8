"""Looks up the values that `secrets` refers to. Only the references are ever stored."""

from __future__ import annotations

import json
from collections.abc import Mapping

from airflow.sdk import BaseHook, Connection, Variable
from airflow.sdk.log import mask_secret

from airflow_zernel.bridge.connections import lookups
from airflow_zernel.bridge.versions import AirflowNotFoundException
from airflow_zernel.core.arguments import MAX_WORD_BYTES
from airflow_zernel.core.errors import BadSpec

CONNECTION_FIELDS = ("password", "login", "host", "port", "schema")
# With the usual limit on the stack, Linux gives a program 2 MiB for all of its arguments and its environment.
MAX_TOTAL_BYTES = 2_000_000


def resolve(references: Mapping[str, str]) -> dict[str, str]:
    """Return the values by name, and hide them in logs. `k8s:` references are left to the kubelet."""
    values = {}
    for name, reference in references.items():
        source, _, path = reference.partition(":")
        if source != "k8s":
            values[name] = _variable(name, path) if source == "var" else _connection_field(name, path)
            _check_value(name, values[name])
            mask_secret(values[name])
    if sum(len(f"{name}={value}".encode(errors="replace")) for name, value in values.items()) > MAX_TOTAL_BYTES:
        largest = max(values, key=lambda name: len(values[name]))
        raise BadSpec(f"secrets: together they are over {MAX_TOTAL_BYTES:,} bytes. The largest is {largest}.")
    return values


def _check_value(name: str, value: str) -> None:
    """Refuse what no environment variable can hold, without repeating any of it."""
    try:
        entry = f"{name}={value}".encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise BadSpec(f"secrets[{name!r}]: its value is not valid Unicode. Store it as base64.") from None
    if b"\0" in entry:
        raise BadSpec(f"secrets[{name!r}]: its value has a NUL, which no variable can hold. Store it as base64.")
    if len(entry) >= MAX_WORD_BYTES:
        raise BadSpec(
            f"secrets[{name!r}]: its value is over the 128 KiB that Linux allows for a variable. "
            "Keep it in a file on the nodes, or in a mounted Secret."
        )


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
