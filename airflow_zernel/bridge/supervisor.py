"""Sends requests to Airflow's supervisor, the process that talks to the API server for a worker or a triggerer."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from airflow.sdk.execution_time import task_runner

from airflow_zernel.core.tasks import wait_without_cancelling

REQUEST_TIMEOUT = 10.0

Send = Callable[[Any], Awaitable[Any]]


def send(message: Any) -> Any:
    return task_runner.SUPERVISOR_COMMS.send(message)


async def send_from_worker(message: Any) -> Any:
    """It blocks, so that a cancelled request cannot still be in flight when the main thread sends the next."""
    try:
        return send(message)
    except asyncio.CancelledError:  # Nothing was awaited, so this is not our caller's cancellation.
        raise ConnectionError("Airflow cancelled the request.") from None


async def send_from_trigger(message: Any, timeout: float = REQUEST_TIMEOUT) -> Any:
    """Return the answer, or raise an ordinary error. It raises `CancelledError` only if the caller is cancelled.

    The request itself is never cancelled: before Airflow 3.3, its answer would be handed to the next request.
    """
    comms = task_runner.SUPERVISOR_COMMS
    # `dag.test()` runs a trigger inside the worker, which has no `asend`.
    sending = comms.asend(message) if hasattr(comms, "asend") else asyncio.to_thread(comms.send, message)
    return await wait_without_cancelling(sending, timeout)
