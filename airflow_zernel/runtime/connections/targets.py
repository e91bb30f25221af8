"""Turn a target into a backend, and a URL into storage, with the credentials of Airflow's connections."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from airflow_zernel.compat import AirflowNotFoundException
from airflow_zernel.core.backend import Backend
from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.runtime.connections import fetches, lookups


def backend_for(target: Any, dag_folder: Path | None = None, asked_at: float | None = None) -> Backend:
    """This blocks: it imports a client library, and reads connections and files."""
    kind = target.get("type") if isinstance(target, dict) else None
    try:
        if kind == "local":
            from airflow_zernel.backends.hosts import local_backend

            return local_backend(target)
        if kind == "ssh":
            from airflow_zernel.runtime.connections.pools import pool_backend

            return pool_backend(target.get("conn_id", "ssh_default"), target, asked_at)
        if kind == "kubernetes":
            from airflow_zernel.runtime.connections.clusters import fetch_cluster

            cluster = fetch_cluster(target.get("conn_id", "kubernetes_default"), asked_at=asked_at)
            return cluster.backend(target, dag_folder)
    except AirflowNotFoundException as error:
        for conn_id in filter(None, (target.get("conn_id"), target.get("jump_conn_id"))):
            if conn_id in str(error):
                lookups.confirm_no_connection(conn_id)
        raise BadSpec(f"conn_id: {error}. Add the connection, or name another.") from None
    raise BadSpec(f"target: should be targets.local(), targets.ssh(...) or targets.kubernetes(...) (got {target!r}).")


async def abackend_for(target: Any) -> Backend:
    return await fetches.in_turn(lambda asked_at: backend_for(target, None, asked_at))


def storage(url: str) -> Any:
    from airflow.sdk import ObjectStoragePath

    return ObjectStoragePath(url)


def check_log_url(url: str, slot: str) -> None:
    """A `log_dir` that cannot be written is better found before training than after it."""

    def write() -> None:
        probe = storage(f"{url.rstrip('/')}/{slot}/.writable")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"")
        probe.unlink()

    try:
        with ThreadPoolExecutor(1) as thread:  # S3's library starts an event loop, and the caller's thread has one
            thread.submit(write).result()
    except Exception as error:  # each store's library has its own
        raise (BadSpec if isinstance(error, ValueError | ImportError) else Refused)(
            f"log_dir: Airflow cannot write to {url}: {error!r}. Install the store's provider, and name its "
            "connection in the URL, as in s3://CONN_ID@bucket/logs."
        ) from None
