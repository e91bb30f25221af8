import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_zernel.agent.protocol import encode
from airflow_zernel.agent.reporting.output import MAX_LINE_LENGTH, LineSplitter
from airflow_zernel.agent.reporting.redaction import Redactor
from airflow_zernel.agent.reporting.status import MAX_VERDICT_BYTES, shorten


def split(*reads, secrets=(), seconds_apart=0):
    splitter = LineSplitter(Redactor(list(secrets)))
    return [
        line for n, data in enumerate([*filter(None, reads), b""]) for line in splitter.feed(data, n * seconds_apart)
    ]


@pytest.mark.parametrize(
    ("reads", "lines"),
    [
        ([b"a\n\nb"], ["a", "", "b"]),
        ([b"a\r", b"\nb\r\n"], ["a", "b"]),
        ([b"\xe2", b"\x98\x83\n"], ["\N{SNOWMAN}"]),
        ([b"\xff ends inside \xe2"], ["\\xff ends inside \\xe2"]),
        ([b"\r1%", b"\r2%", b"\r3%", b"\r4%", b"\r100%\n"], ["1%", "100%"]),
        ([b"1%\r", b"2%\r", b"3%\r"], ["1%", "3%"]),
    ],
)
def test_bytes_become_lines(reads, lines):
    assert split(*reads) == lines


def test_a_progress_bar_shows_now_and_then():
    assert split(*(f"\r{n}".encode() for n in range(12)), seconds_apart=1) == ["0", "5", "10", "11"]


@settings(derandomize=True, deadline=None)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\r")), data=st.data())
def test_where_reads_fall_makes_no_difference(text, data):
    raw = f"{text}\n".encode()
    cut = data.draw(st.integers(0, len(raw)))
    assert split(raw[:cut], raw[cut:]) == text.split("\n")


@pytest.mark.parametrize("offset", range(-12, 3, 2))
def test_a_secret_is_hidden_wherever_a_long_line_is_cut(offset):
    before = "." * (MAX_LINE_LENGTH + offset)
    raw = f"{before}top-secret{before}".encode()
    lines = split(*(raw[at : at + 7] for at in range(0, len(raw), 7)), secrets=["top-secret"])
    assert "".join(lines) == f"{before}***{before}"
    assert max(map(len, lines)) <= MAX_LINE_LENGTH


def test_a_verdict_fits_a_termination_message_and_keeps_the_last_line():
    exits = [{"rank": rank, "code": 1, "told": False, "tail": ["x" * 500] * 59 + ["ValueError"]} for rank in range(8)]
    status = {"state": "failed", "lines": 7, "exits": exits, "metrics": {"é" * 3000: 1}}
    verdict = encode(shorten(status, MAX_VERDICT_BYTES))
    assert len(verdict) <= MAX_VERDICT_BYTES
    short = json.loads(verdict)
    assert (short["state"], short["cut"], short["lines"]) == ("failed", True, 7)
    assert short["exits"][0]["tail"][-1] == "ValueError"
