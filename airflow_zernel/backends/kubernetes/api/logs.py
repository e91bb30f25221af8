"""Follow the output of one run of one container, across broken connections and rotated files."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from typing import NamedTuple

import aiohttp

from airflow_zernel.backends.kubernetes.api.client import (
    RESPONSE_TIMEOUT,
    ApiClient,
    Forbidden,
    NotFound,
    Rejected,
    ServerError,
    split_lines,
    wait_at_most,
)
from airflow_zernel.backends.kubernetes.api.resources import PODS
from airflow_zernel.core.backoff import Backoff
from airflow_zernel.core.errors import ZernelError

MAX_LINE_BYTES = 4 * 2**20
# Some kubelets fall silent when they rotate a log, which they do within 10 s of its growing. So a silent
# stream is opened again, and the less often the longer it has had nothing to give.
MIN_IDLE, MAX_IDLE = 15, 960
# After a line that came alone. A quiet agent gives a status every 30 s, and so keeps its stream.
SPARSE_IDLE = 45
# The longest pause after a stream that gave lines. More may follow, and a rotation would take them.
POLL_SECONDS = 3
# Once the container has ended, the rest of its log is on disk and comes without a pause.
IDLE_AT_END = 5
# How often a kubelet may fail to serve the rest of an ended container's log.
LAST_ATTEMPTS = 4
# Every pod has its own read buffer, and a noisy pod keeps it full.
READ_BUFFER_BYTES = 16 * 1024
STAMPED = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d) ")


class LogLine(NamedTuple):
    """One line of a container's log."""

    stamp: str  # the node's time, which sorts as text
    text: bytes


class LogFollower:
    """Reads one run of a container's log. Its owner watches the pod, and tells it when the container has ended."""

    def __init__(
        self,
        client: ApiClient,
        namespace: str,
        pod: str,
        container: str,
        since: str | None = None,
        changed: Callable[[], None] = lambda: None,
    ) -> None:
        """`since` is the stamp of the first line to give. `changed` is called when `problem` changes."""
        self._changed = changed
        self.problem: str | None = None  # why the log cannot be read at present; after the end, why some is missing
        self._client, self._path, self._container = client, PODS.path(namespace, f"{pod}/log"), container
        self._stamp = since or ""
        self._given = 0  # lines with that very stamp
        self._ended = asyncio.Event()
        self._previous = self._gone = False
        self._idle: float = MIN_IDLE
        self._grew_at = time.monotonic()
        self._reading: tuple[aiohttp.ClientResponse, asyncio.TimerHandle] | None = None

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def end(self, *, restarted: bool = False, gone: bool = False) -> None:
        """The run is over. If its pod is `gone`, only a stream that is already open can give any more."""
        is_news = not self._ended.is_set()
        self._previous, self._gone = restarted, gone
        self._ended.set()
        if is_news and self._reading:
            self._expect_data(self._reading[0])

    async def lines(self) -> AsyncGenerator[list[LogLine], None]:
        """Yield each line once, reading no further ahead than the consumer, and stop after the last."""
        failures, backoff = 0, Backoff(0.5, 10)
        while not self._gone:
            is_last, began, has_given = self._ended.is_set(), time.monotonic(), False
            try:
                async with aclosing(self._read(follow=not is_last)) as batches:
                    async for batch in batches:
                        failures, has_given = 0, True
                        yield batch
                if is_last:
                    return
            except Forbidden:
                raise
            except ZernelError as error:
                failures += 1
                self._report(str(error) if failures >= LAST_ATTEMPTS else None)
                is_lost = isinstance(error, Rejected | ServerError) and failures >= LAST_ATTEMPTS
                if is_last and (is_lost or isinstance(error, NotFound)):
                    self.problem = str(error)
                    return
            if time.monotonic() - self._grew_at >= self._idle:
                self._idle = min(self._idle * 4, MAX_IDLE)
            # A kubelet that cannot watch the file ends each stream at once, and is then asked less and less often.
            if time.monotonic() - began >= MIN_IDLE or (is_last and failures == 1):
                backoff.reset()
            pause = backoff.next_pause()
            pause = min(pause, POLL_SECONDS) if has_given else pause
            await (asyncio.sleep(pause) if is_last else wait_at_most(pause, self._ended))

    def _report(self, problem: str | None) -> None:
        if problem != self.problem:
            self.problem = problem
            self._changed()

    async def _read(self, *, follow: bool) -> AsyncGenerator[list[LogLine], None]:
        query = {"container": self._container, "timestamps": "true", "follow": str(follow).lower()}
        if self._previous:
            query["previous"] = "true"
        if self._stamp:
            query["sinceTime"] = self._stamp  # The server rounds it down to a second, so lines come again.
        repeats = self._given if self._stamp else None
        timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=RESPONSE_TIMEOUT + (self._idle if follow else 0))
        with suppress(_Idle):
            opening = self._client.open(
                "GET", self._path, params=query, timeout=timeout, read_bufsize=READ_BUFFER_BYTES
            )
            async with opening as response:
                self._report(None)
                async for raw in split_lines(self._chunks(response, follow), MAX_LINE_BYTES):
                    lines = _parse(raw)
                    if repeats is not None:
                        lines, repeats = self._drop_repeats(lines, repeats)
                    if lines:
                        self._note(lines)
                        yield lines
                    await asyncio.sleep(0)

    async def _chunks(self, response: aiohttp.ClientResponse, follow: bool) -> AsyncIterator[bytes]:
        while True:
            self._expect_data(response)
            try:
                chunk = await response.content.readany()
            except aiohttp.ClientConnectionError:
                if follow:
                    raise _Idle from None
                raise
            finally:
                self._expect_data(None)
            if not chunk:
                return
            yield chunk

    def _expect_data(self, response: aiohttp.ClientResponse | None) -> None:
        """Break the response off unless it gives something soon."""
        if self._reading:
            self._reading[1].cancel()
        idle = IDLE_AT_END if self._ended.is_set() else self._idle
        self._reading = (response, asyncio.get_running_loop().call_later(idle, response.close)) if response else None

    def _drop_repeats(self, lines: list[LogLine], repeats: int) -> tuple[list[LogLine], int | None]:
        """Return the new lines, and how many more with the last stamp are repeats; None once past them."""
        for index, line in enumerate(lines):
            if line.stamp > self._stamp or (line.stamp == self._stamp and not repeats):
                return lines[index:], None
            repeats -= line.stamp == self._stamp
        return [], repeats

    def _note(self, lines: list[LogLine]) -> None:
        stamp = lines[-1].stamp
        self._given = sum(line.stamp == stamp for line in lines) + (self._given if stamp == self._stamp else 0)
        self._stamp = stamp
        previous, self._grew_at = self._grew_at, time.monotonic()
        self._idle = MIN_IDLE if self._grew_at - previous < MIN_IDLE else SPARSE_IDLE


class _Idle(Exception):
    """A followed stream was closed because it was silent."""


def _parse(raw: list[bytes]) -> list[LogLine]:
    """Drop lines with no stamp. Such a line is an error from the kubelet, or the end of a line already given."""
    matches = filter(None, map(STAMPED.match, raw))
    return [LogLine(match[0][:-1].decode(), match.string[match.end() :]) for match in matches]
