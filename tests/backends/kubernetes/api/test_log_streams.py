"""How often a pod's log is opened. The server is scripted, and the follower's times are shortened."""

import asyncio
from contextlib import aclosing

from airflow_zernel.backends.kubernetes.api import logs
from airflow_zernel.backends.kubernetes.api.logs import LogFollower
from tests.backends.kubernetes.api.test_client import HANG, serve, stamped

MIN_IDLE = 0.1


def test_a_log_that_grows_seldom_keeps_its_stream(monkeypatch):
    monkeypatch.setattr(logs, "MIN_IDLE", MIN_IDLE)
    monkeypatch.setattr(logs, "SPARSE_IDLE", 600)

    async def streams_opened_in_silence():
        async with serve(*[[stamped((1, b"a status")), HANG]] * 10) as (server, client):
            follower = LogFollower(client, "ml", "pod", "main")
            await asyncio.sleep(2 * MIN_IDLE)  # so that the line comes alone
            async with aclosing(follower.lines()) as batches:
                await anext(batches)
                before, reading = len(server.requests), asyncio.ensure_future(anext(batches))
                await asyncio.sleep(15 * MIN_IDLE)
                reading.cancel()
                await asyncio.wait([reading])
            return len(server.requests) - before

    assert asyncio.run(streams_opened_in_silence()) == 0
