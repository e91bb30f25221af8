"""Helpers that end asyncio tasks in good order, and let none of them end silently."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def name_of(task: asyncio.Task[Any]) -> str:
    return str(getattr(task.get_coro(), "__qualname__", task.get_name()))


def result_of(task: asyncio.Task[T]) -> T:
    """Return the result of a finished task that we did not cancel.

    Libraries sometimes leak a cancellation. Passed on as it is, it would look like an order to stop.
    """
    if task.cancelled():
        raise RuntimeError(f"The background task {name_of(task)} was cancelled unexpectedly.")
    return task.result()


async def wait_without_cancelling(work: Coroutine[Any, Any, T], timeout: float) -> T:
    """Like `asyncio.wait_for`, but the work goes on after a timeout, and after the caller is cancelled."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # a late error is of no use to anyone
    await asyncio.wait([task], timeout=timeout)
    if not task.done():
        raise asyncio.TimeoutError(f"There was no answer in {timeout:g} s.")
    return result_of(task)


async def finish_despite_cancel(work: Coroutine[Any, Any, object]) -> None:
    """Wait for the work however often we are cancelled: Airflow cancels an unwanted trigger again each second."""
    task = asyncio.create_task(work)
    while not task.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    if not task.cancelled():  # as it is when the whole event loop shuts down
        task.result()


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel the tasks, and return once they have all unwound, whatever they raise."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
