"""A watch that is closed ends its requests in mid-flight, and whatever uses their connections next must not suffer."""

import asyncio
from contextlib import aclosing

from tests.support.sites import JOB, on


async def first_snapshot(backend, record):
    async with aclosing(backend.watch(record)) as facts:
        return await anext(facts)


@on(JOB)
def test_a_watch_that_follows_a_closed_one_gets_its_snapshot(runner, site):
    task = runner.run("print()", launcher="direct", gpus_per_node=64, wait_for_completion=False, **site.arguments())

    async def look_often():
        backend = task.operator._backend()
        try:
            record = await backend.records.read(task.value["job"])
            return [await asyncio.wait_for(first_snapshot(backend, record), 60) for _ in range(40)]
        finally:
            await backend.close()

    presences = {snapshot.nodes[0].presence for snapshot in asyncio.run(look_often())}
    assert presences <= {"queued", "starting"}
