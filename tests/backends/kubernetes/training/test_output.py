"""Where a later watcher resumes an agent's log."""

import asyncio
import json
from types import SimpleNamespace

from airflow_zernel.backends.kubernetes.api.logs import LogLine
from airflow_zernel.backends.kubernetes.training.output import AgentOutput

STATUS = json.dumps({"v": 1, "n": 0, "status": {"state": "running"}}).encode()


def read(log, position=None):
    """Follow a log of stamps and texts from a position, as the kubelet would serve it."""
    output, given = AgentOutput("0/uid", 0, position), []

    async def lines():
        yield [LogLine(stamp, text) for stamp, text in log if stamp >= output.since]

    async def put(*batch):
        given.extend(batch)

    follower = SimpleNamespace(lines=lines, problem=None)
    asyncio.run(output.copy(follower, SimpleNamespace(put=put), lambda has_new_state: None, lambda: None))
    return given, output.status


def test_a_new_watcher_of_a_silent_job_reads_only_its_last_statuses():
    log = [(f"{second:05}", STATUS) for second in range(5000)]
    again, status = read(log, read(log)[0][-1].position)

    assert (len(again), status) == (2, {"state": "running"})


def test_text_is_not_repeated_by_a_watcher_that_saved_its_position_while_catching_up():
    log = [("1", STATUS), ("2", b"a warning")]
    first = read(log)[0]
    second = read(log, first[-1].position)[0]
    third = read(log, second[-1].position)[0]

    assert [line for batch in (*first, *second, *third) for line in batch.lines] == ["a warning"]
