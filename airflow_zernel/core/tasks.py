"""End asyncio tasks in good order."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Coroutine
from typing import Any


async def see_through(work: Coroutine[Any, Any, object]) -> None:
    """Wait for it however often we are cancelled: Airflow cancels an unwanted trigger again each second."""
    task = asyncio.create_task(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    if not task.cancelled():  # as it is when the whole event loop shuts down
        task.result()


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Return once they have all unwound, whatever they raise."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
