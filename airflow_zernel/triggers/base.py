"""The base class of the triggers."""

from __future__ import annotations

import asyncio
import time
from abc import abstractmethod
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_zernel.bridge import logpipe
from airflow_zernel.bridge.api_server import ApiServer
from airflow_zernel.core.tasks import cancel_all

# The worker that deferred the task may still be exiting. If the scheduler hears of that exit after it has queued the
# task again, it fails the task, and nothing tells a trigger when it has heard.
WORKER_EXIT_SECONDS = 10.0
# How long a sensor's trigger waits for a connection that Airflow does not return.
LOOKUP_TIMEOUT = 300.0

_api_server = ApiServer()


def sensor_timeout(seconds: float) -> timedelta:
    """Return a deferred sensor's timeout, which must not pass while its trigger is delaying an event."""
    return timedelta(seconds=max(seconds, 3 * WORKER_EXIT_SECONDS))


class OnceTrigger(BaseTrigger):
    """A trigger that fires once. Airflow stores its class path and keywords, so those never change."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fired = False

    async def run(self) -> AsyncIterator[TriggerEvent]:
        earliest = time.monotonic() + WORKER_EXIT_SECONDS
        contact = [asyncio.create_task(_api_server.make_contact())] if self.task_instance else []
        try:
            event = await self._wait_for_event()
        finally:
            await cancel_all(contact)
        # Under `dag.test()` a trigger has no id, and there is no scheduler.
        if self.trigger_id is not None and (early := earliest - time.monotonic()) > 0:
            await logpipe.room()
            self.log.info("The task resumes in %.1f s. Airflow may fail one that resumes right after deferring.", early)
            await asyncio.sleep(early)
        if self.task_instance:
            await _api_server.wait_until_up(self.log)
        await self._before_firing()
        self._fired = True
        yield TriggerEvent(event)

    @abstractmethod
    async def _wait_for_event(self) -> dict[str, Any]: ...

    async def _before_firing(self) -> None:
        pass
