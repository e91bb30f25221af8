import asyncio
import dataclasses
import itertools
from types import SimpleNamespace

import pytest

from airflow_zernel.core.facts import Lines, parse_event
from airflow_zernel.core.output import relay as relay_module
from airflow_zernel.core.output.relay import Relay
from airflow_zernel.core.record import Mark
from airflow_zernel.core.tasks import cancel_all
from tests.support.logs import ListLog
from tests.support.records import draft


def batch(first, count, node=0):
    return Lines(f"s{node}", node, first, f"rank {node}", [str(n) for n in range(first, first + count)], f"at {first}")


def relayed(batches, record=None):
    """The lines that are logged, and the cursor."""

    async def run():
        entries = ListLog()
        relay = Relay(record or draft(nodes=2), entries)
        for each in batches:
            relay.add(each)
        running = asyncio.create_task(relay.run())
        await relay.flush(60)
        running.cancel()
        return "\n".join(entries).splitlines(), relay.cursor

    return asyncio.run(run())


def test_repeats_are_dropped_and_gaps_counted():
    lines, cursor = relayed([batch(0, 2), batch(0, 2), batch(1, 2), batch(7, 1), batch(10, 0)])
    assert [line.split(" out of")[0] for line in lines] == [
        *("[rank 0] 0", "[rank 0] 1", "[rank 0] 2"),
        *("[node 0] ... 4 lines left", "[rank 0] 7", "[node 0] ... 2 lines left"),
    ]
    assert cursor == {"s0": Mark(lines=10, position="at 10")}


def test_it_resumes_in_the_middle_of_a_batch():
    lines, _ = relayed([batch(0, 4)], draft().replace(cursor={"s0": Mark(lines=3)}))
    assert lines == ["[rank 0] 3"]


@pytest.fixture
def small_backlog(monkeypatch):
    monkeypatch.setattr(relay_module, "BACKLOG_CHARACTERS", 8000)
    monkeypatch.setattr(relay_module, "BEGINNING_CHARACTERS", 3000)


@pytest.mark.parametrize("is_numbered", [True, False])
def test_a_noisy_node_keeps_its_beginning_and_its_end_and_a_quiet_one_all(small_backlog, is_numbered):
    noisy = [batch(first, 100) for first in range(0, 10_000, 100)]
    noisy = noisy if is_numbered else [dataclasses.replace(each, first=None) for each in noisy]
    lines, _ = relayed([batch(0, 1, node=1), *noisy])

    lines.remove("[rank 1] 0")
    assert lines.pop(300).startswith("[node 0] ... 9500 lines left out")
    assert lines == [f"[rank 0] {n}" for n in (*range(300), *range(9800, 10_000))]


def test_only_a_few_jobs_at_once_hold_a_large_backlog(small_backlog):
    async def first_lines():
        logs = [ListLog() for _ in range(relay_module.MAX_LARGE_BACKLOGS + 1)]
        relays = [Relay(draft(), log) for log in logs]
        for relay, first in itertools.product(relays, range(0, 500, 100)):
            relay.add(batch(first, 100))
        running = [asyncio.create_task(relay.run()) for relay in relays]
        await asyncio.gather(*(relay.flush(60) for relay in relays))
        await cancel_all(running)
        return [log[0].partition("\n")[0] for log in logs]

    for _ in range(2):  # the places are free again
        *whole, cut = asyncio.run(first_lines())
        assert set(whole) == {"[rank 0] 0"}
        assert cut.startswith("[node 0] ... 400 lines left out")


def test_nodes_that_do_not_print_still_move_the_cursor():
    lines, cursor = relayed([batch(0, 1), batch(5, 2, node=1)], draft(nodes=2, log_nodes=[0]))
    assert (lines, cursor["s1"].lines) == (["[rank 0] 0"], 7)


@pytest.mark.parametrize(
    "raw", [b"python3: not found", b"[1]", b'{"v": 99}', b'{"v": 1, "n": 3, "lines": ["cut', b"\xff"]
)
def test_what_is_no_event_is_logged_as_text(raw):
    lines, status = parse_event(raw, "s0", 0, None)
    assert status is None
    assert relayed([lines])[0] == [f"[node 0] {raw.decode(errors='replace')}"]


def test_other_work_goes_on_between_the_entries_of_a_backlog():
    async def run():
        turns, seen = [], []
        relay = Relay(draft(), SimpleNamespace(info=lambda entry: seen.append((len(turns), len(entry)))))
        relay.add(batch(0, 5000))
        running, flushed = asyncio.create_task(relay.run()), asyncio.create_task(relay.flush(60))
        while not flushed.done():
            turns.append(await asyncio.sleep(0))
        running.cancel()
        return seen

    turns, lengths = zip(*asyncio.run(run()), strict=True)
    assert len(set(turns)) == len(turns) > 10
    assert max(lengths) < 2 * relay_module.ENTRY_CHARACTERS
