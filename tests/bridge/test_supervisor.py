"""A request that Airflow cancels is an ordinary error. A cancellation would read as an order to stop the trigger."""

import asyncio
from concurrent import futures
from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time import task_runner

from airflow_zernel.bridge import supervisor
from airflow_zernel.bridge.connections import fetches
from airflow_zernel.core.errors import Refused
from airflow_zernel.core.log import WarningList
from airflow_zernel.ui.publisher import ViewPublisher
from tests.ui.test_view import ATTEMPT, TASK, running, snapshot


@pytest.fixture
def comms(monkeypatch):
    return lambda **methods: monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", SimpleNamespace(**methods), False)


async def cancelled_future(message):
    """As when the triggerer's reader has ended."""
    future = asyncio.get_running_loop().create_future()
    future.cancel("Reader loop exited")
    await future


async def cancelled_task(message):
    """As when the supervisor has closed its socket."""
    asyncio.current_task().cancel("Supervisor closed")
    await asyncio.sleep(0)


def raising(error):
    def send(message):
        raise error

    return send


@pytest.mark.parametrize(
    ("send", "methods"),
    [
        (supervisor.send_from_trigger, {"asend": cancelled_future}),
        (supervisor.send_from_trigger, {"asend": cancelled_task}),
        (supervisor.send_from_trigger, {"send": raising(futures.CancelledError)}),
        (supervisor.send_from_worker, {"send": raising(asyncio.CancelledError)}),
    ],
)
def test_a_cancelled_request_only_makes_the_tab_warn(comms, send, methods):
    comms(**methods)
    log = WarningList()
    asyncio.run(ViewPublisher(TASK, ATTEMPT, log, send)(running(), snapshot(1)))
    [warning] = log.warnings
    assert "The Training tab could not be updated" in warning


def test_a_cancelled_caller_ends_and_its_request_goes_on(comms):
    async def run():
        asked, answered, finished = asyncio.Event(), asyncio.Event(), asyncio.Event()

        async def asend(message):
            asked.set()
            await answered.wait()
            finished.set()

        comms(asend=asend)
        caller = asyncio.create_task(ViewPublisher(TASK, ATTEMPT, WarningList())(running(), snapshot(1)))
        await asked.wait()
        caller.cancel()
        await asyncio.wait([caller])
        answered.set()
        await finished.wait()
        return caller

    assert asyncio.run(asyncio.wait_for(run(), 60)).cancelled()


@pytest.mark.parametrize("error", [asyncio.CancelledError, futures.CancelledError])
def test_a_cancelled_fetch_of_a_connection_is_an_error(error):
    with pytest.raises(Refused, match="cancelled a request"):
        asyncio.run(fetches.in_turn(raising(error)))
