"""What the journal writes is read back as it was, and nothing else in the stream can hurt a reader."""

import asyncio
import json
import sys
import tempfile
from unittest import mock

from hypothesis import example, given, settings
from hypothesis import strategies as st

from airflow_zernel.agent import protocol
from airflow_zernel.agent.plan import Plan
from airflow_zernel.agent.reporting.journal import Journal
from airflow_zernel.agent.reporting.redaction import Redactor
from airflow_zernel.agent.reporting.status import MAX_VERDICT_BYTES, shorten
from airflow_zernel.core.facts import parse_event
from airflow_zernel.core.output.relay import Relay
from tests.support.facts import ending, exit_, record
from tests.support.logs import ListLog

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)

LINE = st.text(st.characters(codec="utf-8", exclude_characters="\n"), max_size=20) | st.just('{"v":1,"n":0}')
SCALAR = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
JSON = st.recursive(SCALAR, lambda part: st.lists(part) | st.dictionaries(st.text(max_size=5), part), max_leaves=5)
STATUS = st.fixed_dictionaries(
    {"state": st.sampled_from(protocol.STATES)}, optional={"metrics": st.dictionaries(LINE, SCALAR, max_size=3)}
)
ENTRIES = st.lists(st.lists(LINE, min_size=1, max_size=3) | STATUS, min_size=1, max_size=6)
SOUND = {"v": 1, "n": 0, "tag": "rank 0", "lines": ["a"], "status": {"state": "running"}}


def written(entries):
    """By a real journal. A list is a rank's lines, and a dict a status."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as stream,
        mock.patch.object(sys, "stdout", stream),
    ):
        journal = Journal(Plan("job", folder=folder), 0, Redactor([]))
        for entry in entries:
            journal.write("rank 0", entry) if isinstance(entry, list) else journal.report(entry)
        journal.flush()
        stream.seek(0)
        return stream.read().splitlines(keepends=True)


def printed(entries):
    return [f"[rank 0] {line}" for entry in entries if isinstance(entry, list) for line in entry]


def logged(stream):
    """The task's log, as lines."""

    async def relay_all():
        relay = Relay(record(), said)
        running = asyncio.create_task(relay.run())
        for raw in stream:
            relay.add(parse_event(raw, "stream", 0, None)[0])
        await relay.flush(60)
        running.cancel()

    said = ListLog()
    asyncio.run(relay_all())
    return [line for entry in said for line in entry.split("\n")]


@seeded
@given(ENTRIES)
def test_lines_and_statuses_come_back_as_they_were_written(entries):
    count = 0
    for entry, raw in zip(entries, written(entries), strict=True):
        lines, status = parse_event(raw, "stream", 0, None)
        assert lines.first == count
        if isinstance(entry, list):
            assert (lines.tag, lines.lines, status) == ("rank 0", entry, None)
            count += len(entry)
        else:  # as text, since NaN does not equal itself
            assert json.dumps(status, sort_keys=True) == json.dumps({**entry, "lines": count}, sort_keys=True)


@seeded
@given(ENTRIES, st.data())
def test_reading_again_from_anywhere_repeats_no_line(entries, data):
    stream = written(entries)
    broke_at = data.draw(st.integers(0, len(stream)))
    resumed_at = data.draw(st.integers(0, broke_at))
    assert logged(stream[:broke_at] + stream[resumed_at:]) == printed(entries)


@seeded
@given(ENTRIES, st.lists(LINE, min_size=1, max_size=3), st.data())
def test_a_torn_event_is_shown_as_text_and_its_lines_are_counted(before, lost, data):
    *whole, torn, last = written([*before, lost, ["the end"]])
    torn = torn[: data.draw(st.integers(1, len(torn) - 2))]
    *kept, text, gap, end = logged([*whole, torn, last])
    assert (kept, end) == (printed(before), "[rank 0] the end")
    assert text.startswith("[node 0] {")
    assert f" {len(lost)} lines left out" in gap


@seeded
@given(st.binary() | JSON.map(lambda value: json.dumps(value).encode()))
@example(b"[" * 100_000)
@example(b'{"v": 1, "n": 1e999}')
@example(b'{"v": 1, "n": ' + b"9" * 5000 + b"}")
@example(b'{"v": 2, "n": 0, "lines": ["from a later agent"]}')
def test_what_is_no_event_is_none(raw):
    assert protocol.decode(raw) is None


@seeded
@given(st.sampled_from(list(SOUND)), JSON)
@example("n", -1)
@example("lines", "text")
@example("lines", [None])
@example("status", {"state": []})
def test_an_event_with_any_value_in_any_field_is_sound_or_none(field, value):
    if event := protocol.decode(json.dumps({**SOUND, field: value}).encode()):
        assert event.first >= 0
        assert event.lines == [*map(str, event.lines)]
        assert event.tag == str(event.tag)
        assert event.status is None or event.status["state"] in protocol.STATES


LONG = st.builds(str.__mul__, LINE, st.sampled_from([1, 50, 400]))


@seeded
@given(st.lists(LONG, max_size=15), LONG, st.dictionaries(LONG, LONG, max_size=3), st.integers(0, 3))
def test_any_verdict_fits_a_termination_message_and_is_still_a_status(tail, message, metrics, ranks):
    why = ending("rank_failed", 0, message=message, tail=tail)
    exits = [exit_(rank, tail) for rank in range(ranks)]
    status = {"state": "failed", "node": 0, "lines": 7, "ending": why, "exits": exits, "metrics": metrics}
    verdict = protocol.encode(shorten(status, MAX_VERDICT_BYTES))
    assert len(verdict) <= MAX_VERDICT_BYTES
    short = json.loads(verdict)
    assert protocol.is_status(short)
    assert (short["lines"], short["ending"]["reason"]) == (7, "rank_failed")
