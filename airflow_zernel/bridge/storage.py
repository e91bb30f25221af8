"""Opens an object store's URL with the credentials of Airflow's connections."""

from __future__ import annotations

import asyncio
from typing import Any

from airflow_zernel.core.blocking import run_blocking
from airflow_zernel.core.errors import BadSpec, Refused


def open_url(url: str) -> Any:
    from airflow.sdk import ObjectStoragePath

    return ObjectStoragePath(url)


def check_log_url(url: str, slot: str) -> None:
    """Raise if `log_dir` cannot be written, so that this is found before training and not after it."""

    def write() -> None:
        probe = open_url(f"{url.rstrip('/')}/{slot}/.writable")
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.write_bytes(b"")
        probe.unlink()

    try:
        run_blocking(asyncio.to_thread(write))  # S3's library needs a thread that has no event loop.
    except Exception as error:  # Each store's library has its own errors.
        raise (BadSpec if isinstance(error, ValueError | ImportError) else Refused)(
            f"log_dir: Airflow cannot write to {url}: {error!r}. Install the store's provider, and name its "
            "connection in the URL, as in s3://CONN_ID@bucket/logs."
        ) from None
