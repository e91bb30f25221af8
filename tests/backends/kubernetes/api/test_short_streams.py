"""Watches and logs that a proxy or a kubelet keeps ending. The server is scripted, and pauses are noted, not taken."""

import asyncio

import pytest

from airflow_zernel.backends.kubernetes.api import informer, logs
from airflow_zernel.backends.kubernetes.api.informer import observe
from airflow_zernel.backends.kubernetes.api.logs import LogFollower
from airflow_zernel.core.backoff import Backoff
from tests.backends.kubernetes.api.test_client import BREAK, QUERY, listing, pod, read_all, serve, stamped, until


@pytest.fixture
def pauses(monkeypatch):
    noted = []

    async def note_sleep(backoff):
        noted.append(backoff.next_pause())

    async def note_wait(seconds, event):
        noted.append(seconds)

    monkeypatch.setattr(Backoff, "sleep", note_sleep)
    monkeypatch.setattr(logs, "wait_at_most", note_wait)
    return noted


def outages_during(*watches):
    async def watch():
        seen = []
        async with (
            serve(listing(1), *watches) as (server, _),
            observe(server.credentials, QUERY, "a", lambda: seen.append(view.outage())) as view,
        ):
            await until(lambda: len(server.requests) >= len(watches) + 2)
        return list(filter(None, seen))

    return asyncio.run(asyncio.wait_for(watch(), 120))


def test_a_watch_that_breaks_after_clean_ones_is_no_outage(pauses):
    assert outages_during([], [], [BREAK], [], [BREAK]) == []


def test_watches_that_report_something_before_they_break_are_no_outage(pauses):
    half_a_line = b'{"type": "ADD'
    assert outages_during(*([{"type": "ADDED", "object": pod(f"a{n}", n)}, half_a_line] for n in range(2, 8))) == []
    assert max(pauses) < 1


def test_quiet_watches_that_a_proxy_cuts_are_no_outage(pauses, monkeypatch):
    monkeypatch.setattr(informer, "SOUND_WATCH_SECONDS", 0)
    assert outages_during(*[[b"{"]] * 4) == []


def test_watches_that_end_at_once_are_opened_less_and_less_often(pauses, monkeypatch):
    monkeypatch.setattr(informer, "SOUND_WATCH_SECONDS", 600)
    assert outages_during(*[[]] * 8) == []
    assert pauses[-1] >= 5


@pytest.mark.parametrize(("has_lines", "shortest", "longest"), [(False, 5, 10), (True, 3, 3)], ids=["quiet", "growing"])
def test_a_log_whose_streams_end_at_once_is_opened_less_and_less_often(pauses, has_lines, shortest, longest):
    lines = [(second, b"line %d" % second) for second in range(1, 9)]
    streams = [[stamped(*lines[: count if has_lines else 1])] for count in range(1, 9)]
    last = [stamped(*lines, (9, b"last"))]

    async def follow():
        async with serve(*streams, last, last) as (_, client):
            return await read_all(LogFollower(client, "ml", "pod", "main"), [], end_after=b"last")

    assert asyncio.run(follow()) == [*(text for _, text in lines), b"last"]
    assert shortest <= pauses[7] <= longest
