"""Measures for how long something has stayed the same, by this process's own clock."""

from __future__ import annotations

import time
from collections.abc import Hashable


class Stopwatch:
    """At most `longest_gap` seconds count between two readings, so that a freeze of this process adds little."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._value: Hashable = None
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self, value: Hashable) -> float:
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._read_at, self._longest_gap) if value == self._value else 0.0
        self._value, self._read_at = value, now
        return self._seconds
