"""Follow a generation's nodes, with one long poll outstanding for each."""

from __future__ import annotations

import asyncio
import re
from collections import deque
from collections.abc import AsyncGenerator, Iterator

from airflow_zernel.agent.protocol import Status
from airflow_zernel.agent.serve.node import Sight, folder_name
from airflow_zernel.backends.hosts.pool import Pool
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.facts import Fault, Lines, Node, Presence, Snapshot, parse_event
from airflow_zernel.core.record import Record

RETRY_SECONDS = 0.5
# Between questions to a node that prints steadily. In a large job it grows with the nodes, as the work would.
BATCH_SECONDS, BATCH_SECONDS_PER_NODE = 0.05, 0.0025

_PRESENCES: dict[str, Presence] = {"absent": "starting", "starting": "starting", "up": "up", "ended": "ended"}
_FAULTS = {
    "lease": Fault("preempted", "Another task took its GPUs before it had started."),
    "reboot": Fault("node_lost", "The host restarted.", "See why in `journalctl --boot=-1` there."),
    "disk": Fault("disk_full", "The disk that holds state_dir is full.", "Make room, or set state_dir= elsewhere."),
    "agent": Fault(
        "node_lost", "The node's agent was killed.", "Look in the host's logs for the OOM killer or logind."
    ),
    "folder": Fault("node_lost", "The node's folder is gone.", "Keep state_dir on a disk that nothing cleans up."),
}


async def watch(pool: Pool, record: Record) -> AsyncGenerator[Snapshot | Lines, None]:
    watchers = [_Watcher(pool, record, index) for index in range(record.spec.nodes)]
    polls = {asyncio.create_task(watcher.poll()): watcher for watcher in watchers}
    shown: Snapshot | None = None
    try:
        while polls:
            # The first snapshot waits for every node, since a guess could be taken for a fact.
            done, _ = await asyncio.wait(polls, return_when=asyncio.FIRST_COMPLETED if shown else asyncio.ALL_COMPLETED)
            for poll in sorted(done, key=lambda poll: polls[poll].node.index):
                watcher = polls.pop(poll)
                for lines in watcher.take(poll.result()):
                    yield lines
                if watcher.node.presence != "ended":
                    polls[asyncio.create_task(watcher.poll())] = watcher
                await asyncio.sleep(0)
            waiting = "; ".join(dict.fromkeys(watcher.trouble for watcher in watchers if watcher.trouble))
            snapshot = Snapshot(tuple(watcher.node for watcher in watchers), waiting or None)
            if snapshot != shown:
                yield (shown := snapshot)
        await asyncio.Event().wait()
    finally:
        for poll in polls:
            poll.cancel()


class _Watcher:
    def __init__(self, pool: Pool, record: Record, index: int) -> None:
        assert record.hosts
        self._pool, self._record = pool, record
        self._host, self._stream = record.hosts[index], f"{record.generation}-{index}"
        self._where = {"slot": record.slot, "name": folder_name(record.generation, index, record.created_at)}
        mark = record.cursor.get(self._stream)
        self._offset = int(mark.position) if mark and mark.position else 0
        self._known: Sight | None = None
        self._pause, self._batch_seconds = 0.0, max(BATCH_SECONDS, BATCH_SECONDS_PER_NODE * record.spec.nodes)
        self._complaints: deque[str] = deque(maxlen=3)
        self.node = Node(index, "starting", self._host)
        self.trouble: str | None = None

    async def poll(self) -> tuple[Sight, bytes] | Refused | Unreachable:
        await asyncio.sleep(self._pause)
        try:
            arguments = {**self._where, "offset": self._offset, "known": self._known}
            sight, data = await self._pool.request(self._host, "jobs.watch", arguments)
            if sight["state"] == "absent" and (self._record.started or self.node.status):
                await self._pool.ask(
                    self._host, "jobs.clear", slot=self._record.slot, generation=self._record.generation
                )
                sight = {"state": "ended", "status": self.node.status, "loss": "folder"}
        except (Refused, Unreachable) as error:
            return error
        return sight, data

    def take(self, outcome: tuple[Sight, bytes] | Refused | Unreachable) -> Iterator[Lines]:
        """Only what has been taken shows in `node`, so that no ending is reported ahead of its last lines."""
        if isinstance(outcome, Exception):
            self.node = Node(self.node.index, "unreachable", self._host, status=self.node.status)
            self.trouble, self._known, self._pause = str(outcome), None, RETRY_SECONDS
            return
        sight, data = outcome
        for raw in data.splitlines(keepends=True):
            lines, _ = parse_event(raw, self._stream, self.node.index, str(self._offset))
            self._offset += len(raw)
            if lines.first is None:
                self._complaints.extend(lines.lines)
            yield lines
        fault = self._fault(sight["loss"], sight["status"]) if sight["loss"] else None
        self.node = Node(self.node.index, _PRESENCES[sight["state"]], self._host, status=sight["status"], fault=fault)
        steady = 0 < len(data) < 2**16 and (sight["status"] or {}).get("state") == "running"
        self.trouble, self._known, self._pause = None, sight, self._batch_seconds * steady

    def _fault(self, loss: str, status: Status | None) -> Fault:
        said = "\n".join(self._complaints)
        if loss != "agent" or status or not said:
            return _FAULTS[loss]
        if re.search(r"(error|fatal).*(pull|manifest|short-name|docker://)", said, re.IGNORECASE):
            return Fault("image_pull", said, "Check image=, and that the SSH user may pull it on the host.")
        advice = "In a container, check container_args, and that the image has the target's python."
        return Fault("unknown", f"The node's agent did not start.\n{said}", advice)
