"""Read a node's output from the segments that its recorder writes. The first release wrote one endless segment."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from airflow_zernel.agent import protocol
from airflow_zernel.agent.serve.recorder import MAX_LINE_BYTES, segment_name

if TYPE_CHECKING:
    from pathlib import Path

# A reply is parsed in one go on an event loop that every trigger shares.
CHUNK_BYTES = 128 * 1024

_SEGMENT = re.compile(r"events(?:\.([0-9]+))?\.jsonl")


class Chunk(NamedTuple):
    """A piece of a node's output."""

    position: int  # of `data`. It is not the one that was asked for if that part of the output is gone.
    data: bytes
    has_more: bool


class EventFiles:
    """The output of one node, as far as it is still kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def newest(self) -> Path:
        return self._folder / segment_name(max(self._starts(), default=0))

    def read(self, position: int, *, has_ended: bool) -> Chunk:
        """Return whole lines from `position` on, or from the first line after it that is still kept."""
        starts = self._starts()
        first = max((start for start in starts if start <= position), default=0)
        for start in (start for start in starts if start >= first):
            is_newest = start == starts[-1]
            try:
                offset, data, has_more = self._read_segment(start, max(position - start, 0), is_newest)
            except FileNotFoundError:  # the recorder has just deleted it
                continue
            if len(data) < MAX_LINE_BYTES and not (is_newest and has_ended):
                data = data[: data.rfind(b"\n") + 1]
            if data or is_newest:
                return Chunk(start + offset, data, has_more or not is_newest)
        return Chunk(position, b"", has_more=False)

    def last_plain_lines(self) -> list[str]:
        """Return the last few lines that are not the agent's, such as a container engine's errors."""
        try:
            with self.newest().open("rb") as file:
                file.seek(max(os.fstat(file.fileno()).st_size - 8192, 0))
                lines = file.read().splitlines()
        except FileNotFoundError:
            return []
        return [line.decode(errors="replace").rstrip() for line in lines if not protocol.decode(line)][-3:]

    def _read_segment(self, start: int, offset: int, is_newest: bool) -> tuple[int, bytes, bool]:
        with (self._folder / segment_name(start)).open("rb") as file:
            if is_newest and offset > os.fstat(file.fileno()).st_size:
                offset = 0  # someone has truncated it, and an agent of the first release goes on writing to it
            file.seek(offset)
            data = file.read(CHUNK_BYTES)
            has_more = len(data) == CHUNK_BYTES
            return offset, data + (file.readline(MAX_LINE_BYTES) if has_more else b""), has_more

    def _starts(self) -> list[int]:
        try:
            names = os.listdir(self._folder)
        except FileNotFoundError:
            return []
        return sorted(int(match[1] or 0) for match in map(_SEGMENT.fullmatch, names) if match)
