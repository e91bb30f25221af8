"""A node's output in segments: bounded, and readable from any position."""

import os

import pytest

from airflow_zernel.agent.serve import recorder
from airflow_zernel.agent.serve.events import EventFiles
from airflow_zernel.agent.serve.recorder import SegmentWriter


@pytest.fixture
def writer(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "SEGMENT_BYTES", 100)
    return SegmentWriter(str(tmp_path), 400)


def write(writer, numbers):
    for number in numbers:
        writer.write(b"%09d\n" % number)


def read(folder, position=0):
    """Return the numbers from a position on, and the position after them."""
    numbers = []
    while True:
        chunk = EventFiles(folder).read(position, has_ended=False)
        numbers += map(int, chunk.data.split())
        position = chunk.position + len(chunk.data)
        if not chunk.has_more:
            return numbers, position


def test_only_the_newest_output_is_kept_and_positions_stay_valid(writer, tmp_path):
    for number in range(1000):
        write(writer, [number])
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 400
    assert read(tmp_path) == (list(range(960, 1000)), 10_000)
    assert read(tmp_path, 9750) == (list(range(975, 1000)), 10_000)
    assert read(tmp_path, 10_000) == ([], 10_000)


def test_a_reader_that_keeps_up_misses_nothing(writer, tmp_path):
    position = 0
    for first in range(0, 700, 7):
        write(writer, range(first, first + 7))
        numbers, position = read(tmp_path, position)
        assert numbers == list(range(first, first + 7))


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 0), lambda path: os.truncate(path, 13)])
def test_lines_after_a_deleted_or_truncated_segment_are_read(writer, tmp_path, damage):
    write(writer, range(5))
    _, position = read(tmp_path)
    damage(tmp_path / "events.jsonl")
    write(writer, range(5, 8))
    assert read(tmp_path, position)[0] == read(tmp_path)[0][-3:] == [5, 6, 7]


def test_the_first_release_s_file_is_read_from_its_start_after_it_was_truncated(tmp_path):
    (tmp_path / "events.jsonl").write_bytes(b"7\n8\n")
    assert read(tmp_path, 5000) == ([7, 8], 4)


def test_a_full_disk_loses_lines_and_nothing_else(writer, tmp_path):
    (tmp_path / "events.jsonl").symlink_to("/dev/full")
    write(writer, range(5))
    (tmp_path / "events.jsonl").unlink()
    write(writer, range(5, 8))
    assert read(tmp_path)[0] == [5, 6, 7]
