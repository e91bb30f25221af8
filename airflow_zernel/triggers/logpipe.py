"""All triggers of a triggerer log through one socket, and a write that finds it full blocks their event loop."""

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
    """None outside a triggerer, where a log may be no file at all."""
    with contextlib.suppress(AttributeError, ValueError):
        return int(structlog.get_config()["logger_factory"].io.fileno())
    return None
