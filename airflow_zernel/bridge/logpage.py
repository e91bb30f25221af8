"""Knows which log files the page of a finished task shows.

    Remote logging      What was uploaded. A worker's file always is. A trigger's is only if the trigger finishes.
    Otherwise           The files on the API server's own disk. If it has none, the file of the task's last worker.

The API server marks its log folder, so that the other parts can tell whether theirs is the same one.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

from airflow_zernel.bridge.versions import conf
from airflow_zernel.core.tasks import cancel_all

MARK = ".zernel-api-server"
# It is renewed, since many sites delete old files from their logs. The margin covers clocks that disagree.
MARK_INTERVAL, MARK_LIFETIME = 60.0, 24 * 3600.0


def log_folder() -> Path:
    return Path(conf.get("logging", "base_log_folder")).expanduser()


def is_remote() -> bool:
    return bool(conf.getboolean("logging", "remote_logging"))


def shows_local_files() -> bool:
    """Whether the page shows this machine's log files. This may block on the disk."""
    with contextlib.suppress(OSError):
        return not is_remote() and time.time() - (log_folder() / MARK).stat().st_mtime < MARK_LIFETIME
    return False


@contextlib.asynccontextmanager
async def marking_log_folder(_: object) -> AsyncIterator[None]:
    """The lifespan of our app in the API server."""
    marking = asyncio.create_task(_keep_mark())
    try:
        yield
    finally:
        await cancel_all([marking])


async def _keep_mark() -> None:
    while True:
        with contextlib.suppress(OSError):  # With no mark, the page repeats lines rather than lack them.
            await asyncio.to_thread(_mark)
        await asyncio.sleep(MARK_INTERVAL)


def _mark() -> None:
    log_folder().mkdir(parents=True, exist_ok=True)
    (log_folder() / MARK).touch()
