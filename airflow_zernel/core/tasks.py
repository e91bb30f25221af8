"""Finish a piece of work in a task that is being cancelled."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any


async def see_through(work: Coroutine[Any, Any, object]) -> None:
    """Wait for it however often we are cancelled: Airflow cancels an unwanted trigger again each second."""
    task = asyncio.create_task(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    if not task.cancelled():  # as it is when the whole event loop shuts down
        task.result()
