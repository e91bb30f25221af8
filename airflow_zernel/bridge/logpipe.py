"""Waits for room in a triggerer's log. All triggers share one socket, and a write to a full one blocks them all."""

from __future__ import annotations

import asyncio
import contextlib
import select

import structlog

from airflow_zernel.core.pace import Gate

_writers = Gate(1)


async def room() -> None:
    """Wait for a turn to log one entry. A socket is writable while mostly empty, which leaves room for others."""
    async with _writers.passage():
        if (pipe := _pipe()) is not None and not select.select([], [pipe], [], 0)[1]:
            loop, writable = asyncio.get_running_loop(), asyncio.Event()
            loop.add_writer(pipe, writable.set)
            try:
                await writable.wait()
            finally:
                loop.remove_writer(pipe)


def _pipe() -> int | None:
    """Return the socket's descriptor. Outside a triggerer the log may not be a file, and this is None."""
    with contextlib.suppress(AttributeError, ValueError):
        return int(structlog.get_config()["logger_factory"].io.fileno())
    return None
