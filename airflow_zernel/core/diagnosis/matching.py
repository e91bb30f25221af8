"""Searches lines for failure signatures, in a bounded time."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

import regex

from airflow_zernel.core.signatures import Signature, built_in

# Seconds of CPU time for a site's patterns, which may backtrack: for one search, and for one diagnosis.
MAX_SEARCH_SECONDS = 0.02
MAX_TOTAL_SECONDS = 0.1
# An ordinary search takes far less. Only the time above this counts, so that many harmless patterns all get their turn.
FREE_SEARCH_SECONDS = 0.0001

# An escape, or else a brace that begins no repeat.
ESCAPE_OR_BRACE = re.compile(r"\\N\{|\\.|(\{)(?![\d,]*\})")


class Match(NamedTuple):
    """A signature, and the line that it matches."""

    signature: Signature
    line: str


class Matcher:
    """The signatures of one diagnosis: the site's, and then the built-in ones. It searches each line only once."""

    def __init__(self, site: Sequence[Signature] = ()) -> None:
        self._site, self._signatures = site, [*site, *built_in()]
        self._matches: dict[str, list[int]] = {}  # a line, to the positions of the signatures that match it
        self._seconds_left = MAX_TOTAL_SECONDS
        self.skipped: dict[str, None] = {}  # the site's patterns that ran out of time, in order

    def find(self, lines: Sequence[str]) -> list[Match]:
        """Return the signatures that match, in their order, each with the last line that it matches."""
        found = {position: line for line in lines for position in self._positions(line)}
        return [Match(self._signatures[position], found[position]) for position in sorted(found)]

    def _positions(self, line: str) -> list[int]:
        if line not in self._matches:
            found = self._site_positions(line)
            found += [len(self._site) + position for position, pattern in _built_in_patterns() if pattern.search(line)]
            self._matches[line] = found
        return self._matches[line]

    def _site_positions(self, line: str) -> list[int]:
        if self._seconds_left <= 0 and len(self.skipped) == self._site_pattern_count:
            return []
        return [
            position
            for position, signature in enumerate(self._site)
            for pattern in signature.patterns
            if pattern not in self.skipped and self._search(pattern, line)
        ]

    @functools.cached_property
    def _site_pattern_count(self) -> int:
        return len({pattern for signature in self._site for pattern in signature.patterns})

    def _search(self, pattern: str, line: str) -> bool:
        if self._seconds_left > 0 and (compiled := _compile_site(pattern)):
            began = time.thread_time()
            try:
                # The time limit counts the whole process's CPU time, so other threads are kept waiting.
                return bool(compiled.search(line, concurrent=False, timeout=MAX_SEARCH_SECONDS))
            except TimeoutError:
                pass
            finally:
                self._seconds_left -= max(time.thread_time() - began - FREE_SEARCH_SECONDS, 0)
        self.skipped[pattern] = None
        return False


@functools.lru_cache(maxsize=4096)
def _compile_site(pattern: str) -> regex.Pattern[str] | None:
    """Compile with `regex`, which has a time limit. Unlike `re`, it would read `{e}` as "allow any mistakes"."""
    try:
        return regex.compile(ESCAPE_OR_BRACE.sub(lambda found: r"\{" if found[1] else found[0], pattern))
    except regex.error:
        return None


@functools.cache
def _built_in_patterns() -> list[tuple[int, re.Pattern[str]]]:
    return [(position, re.compile(pattern)) for position, each in enumerate(built_in()) for pattern in each.patterns]
