"""Read the logs of a training job's containers: all of a log for a watch, or its newest status for a single look."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import aclosing

from airflow_zernel.agent import protocol
from airflow_zernel.agent.protocol import ENDED, Status
from airflow_zernel.backends.kubernetes.api.client import ApiClient, Forbidden, Rejected, ServerError
from airflow_zernel.backends.kubernetes.api.logs import LAST_ATTEMPTS, LogFollower, LogLine
from airflow_zernel.backends.kubernetes.api.resources import Object
from airflow_zernel.backends.kubernetes.common.log_tasks import LogTasks
from airflow_zernel.core.backoff import Backoff
from airflow_zernel.core.facts import Lines, parse_event

# The agent writes a status at least once in each MiB of output, which is fewer lines than the last of these.
TAIL_LINES = (8, 64, 512, 4096, 32768)
MAX_TAIL_BYTES = 16 * 2**20


class AgentOutput:
    """Turns one container's log into `Lines`, and keeps the agent's newest status.

    A position is two time stamps. Reading resumes from the first, a status's, so that a status comes at once. Text
    without numbers is not repeated up to the second.
    """

    def __init__(self, stream: str, node: int, position: str | None, *, tag: str | None = None) -> None:
        """With a `tag`, the container is not an agent, and all that it prints is text."""
        self.stream, self.node, self.tag = stream, node, tag
        self.status: Status | None = None
        self.is_read = False  # to its end, or as far as it ever will be
        self.since, _, self._logged = (position or "").partition(" ")

    @property
    def has_verdict(self) -> bool:
        return self.status is not None and self.status.get("state") in ENDED

    async def copy(
        self,
        follower: LogFollower,
        logs: LogTasks,
        on_status: Callable[[bool], None],
        total_lines: Callable[[], int | None],
    ) -> None:
        """Pass the log on to its end.

        `on_status` is told whether a new status has a new state. `total_lines` gives the agent's own count of its
        lines, so that those which the log has lost are counted.
        """
        async with aclosing(follower.lines()) as batches:
            async for batch in batches:
                lines, status = self._parse(batch)
                await logs.put(*lines)
                if status:
                    before, self.status = self.status, status
                    self.is_read = self.has_verdict
                    on_status(not before or before["state"] != status["state"])
                if self.is_read:
                    return  # What follows is from a container that was restarted.
        if follower.problem:
            await logs.put(self._text(f"The rest of this log cannot be read: {follower.problem}"))
        if total := total_lines():
            await logs.put(Lines(self.stream, self.node, total, "", []))
        self.is_read = True

    def _parse(self, batch: list[LogLine]) -> tuple[list[Lines], Status | None]:
        if self.tag:
            new = (line for line in batch if line.stamp > self._logged)
            return [self._text(line.text.decode(errors="replace").rstrip(), line.stamp) for line in new], None
        parsed, newest = [], None
        for line in batch:
            position = f"{self.since} {max(line.stamp, self._logged)}"
            lines, status = parse_event(line.text, self.stream, self.node, position)
            if lines.first is not None or line.stamp > self._logged:
                parsed.append(lines)
            if status:
                newest, self.since = status, line.stamp
                if status["state"] in ENDED:
                    break
        return parsed, newest

    def _text(self, line: str, stamp: str | None = None) -> Lines:
        position = stamp and f"{stamp} {stamp}"
        return Lines(self.stream, self.node, None, self.tag or f"node {self.node}", [line], position)


async def read_newest_status(
    client: ApiClient, pod: Object, container: str, *, previous: bool, has_ended: bool
) -> Status | None:
    """Return the last status in a container's log, or None if the kubelet does not serve one.

    An ended container's status has the job's result, so its kubelet is asked as often as a watch would ask.
    """
    backoff = Backoff()
    for attempts_left in reversed(range(LAST_ATTEMPTS if has_ended else 1)):
        try:
            return await _search_tail(client, pod, container, previous)
        except Forbidden:
            raise
        except (Rejected, ServerError):
            if attempts_left:
                await backoff.sleep()
    return None


async def _search_tail(client: ApiClient, pod: Object, container: str, previous: bool) -> Status | None:
    size = -1
    for count in TAIL_LINES:
        tail = await client.read_log_tail(pod, container, count, MAX_TAIL_BYTES, previous=previous)
        if len(tail) == size or len(tail) >= MAX_TAIL_BYTES:  # That is all of it, or its newest lines are cut off.
            break
        size = len(tail)
        events = (protocol.decode(line) for line in reversed(tail.split(b"\n")) if b'"status"' in line)
        if status := next((event.status for event in events if event and event.status), None):
            return status
    return None
