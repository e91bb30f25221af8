"""Carries a trigger's log to a worker, for the set-ups in which the task's log page cannot read the trigger's own.

The nodes are no source for that: a lost node, a deleted pod and a rotated log take their output with them. So the
trigger keeps a copy of what it logs. The newest entries are in the record, which a triggerer can still write while it
shuts down. Older ones move to XComs. Of a long log, only the beginning and the end are kept.
"""

from __future__ import annotations

import asyncio
import base64
import contextlib
import itertools
import json
import uuid
import zlib
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from airflow_zernel.core.log import Log
from airflow_zernel.core.transcript import Piece, Transcript

END_BYTES = 3 * 2**20  # kept of the beginning, and of the end
XCOM_BYTES = 2**20
RECORD_BYTES = 64 * 1024  # before packing. Past this, entries move to an XCom.
MAX_PACKED_IN_RECORD = 128 * 1024
MOVE_INTERVAL = 4.0
MAX_WHOLE_LOGS = 4
KEY_PREFIX = "_zernel_log_"
# It lists the other XComs. Airflow cannot, and a trigger that ends may leave some that no transcript names.
LIST_KEY = KEY_PREFIX + "keys"

BEGINNING = "The job's output, as the triggerer saw it. Airflow cannot show the triggerer's own log here."
END = "End of the job's output."


class TaskReader(Protocol):
    """The XComs of one task instance. Any method may raise anything."""

    async def get(self, key: str) -> Any: ...


class TaskStore(TaskReader, Protocol):
    """The same, for a worker or a trigger."""

    async def set(self, key: str, value: Any) -> None: ...

    async def delete(self, key: str) -> None: ...


class Transcriber:
    """A `Log` that passes each entry on, and adds it to a transcript. Logging never waits: `run` does the moving."""

    def __init__(self, log: Log, store: TaskStore, whole_log: str) -> None:
        self._log, self._store, self._whole_log, self._id = log, store, whole_log, uuid.uuid4().hex
        self._base: Transcript | None = None  # the stored transcript that this one follows on from
        self._deleted: set[str] = set()  # of the XComs that may still be listed
        self._has_warned = False
        self._moving, self._is_due = asyncio.Lock(), asyncio.Event()
        self._begin_from(None)

    def info(self, text: str, /) -> None:
        self._log.info(text)
        self._add("info", text)

    def warning(self, text: str, /) -> None:
        self._log.warning(text)
        self._add("warning", text)

    @property
    def transcript(self) -> Transcript:
        """All that is kept. While XComs cannot be written, it may be too large for a record."""
        pieces = [*self._pieces, *([self._newest_piece()] if self._newest else [])]
        whole_logs = dict.fromkeys([*(self._base.whole_logs if self._base else ()), self._whole_log])
        return Transcript(pieces=pieces, writer=self._id, whole_logs=[*whole_logs][-MAX_WHOLE_LOGS:])

    def continues(self, stored: Transcript | None) -> bool:
        """Whether this one follows on from what is stored. It does not once another trigger or a worker has written."""
        return stored == self._base or (stored is not None and stored.writer == self._id)

    def take_up(self, stored: Transcript | None) -> None:
        """Follow on from the stored transcript. Call it whenever reading begins from the stored cursor."""
        if not self.continues(stored):
            self._begin_from(stored)

    def note_stored(self, stored: Transcript | None) -> None:
        if stored and stored.writer == self._id:
            self._base = stored

    async def run(self, on_moved: Callable[[], None]) -> None:
        while await self._is_due.wait():
            await self._move()
            on_moved()
            await asyncio.sleep(MOVE_INTERVAL)

    async def flush(self, timeout: float) -> None:
        """Wait until the transcript fits a record, or for `timeout`."""

        async def move_all() -> None:
            while self._is_due.is_set() and not await self._move():
                await asyncio.sleep(1)

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(move_all(), timeout)

    async def delete_unused(self) -> None:
        """Delete the XComs that neither the stored transcript nor this one needs."""
        unused = self._keys - _keys([*self._pieces, *(self._base.pieces if self._base else ())])
        self._keys -= unused
        with contextlib.suppress(Exception):  # What is left stays listed.
            for key in unused:
                await self._store.delete(key)
                self._deleted.add(key)

    def _begin_from(self, stored: Transcript | None) -> None:
        self._base = stored
        self._pieces = [*stored.pieces] if stored else []
        self._keys = _keys(self._pieces)  # of the XComs that are ours to delete
        self._newest: list[tuple[str, str]] = []
        self._newest_size = 0
        if sum(piece.size for piece in self._pieces if piece.packed) > RECORD_BYTES // 4:
            self._is_due.set()  # Otherwise these and our own newest could together be too large for the record.

    def _add(self, level: str, text: str) -> None:
        self._newest.append((level, text))
        self._newest_size += len(text.encode(errors="replace"))
        if self._newest_size >= RECORD_BYTES:
            self._pieces = _keep_ends([*self._pieces, self._newest_piece()])
            self._newest, self._newest_size = [], 0
            self._is_due.set()

    def _newest_piece(self) -> Piece:
        packed = zlib.compress(json.dumps(self._newest, ensure_ascii=False).encode(errors="replace"))
        lines = sum(text.count("\n") + 1 for _, text in self._newest)
        return Piece(lines=lines, size=self._newest_size, packed=base64.b64encode(packed).decode())

    async def _move(self) -> bool:
        """Move the pieces that are not in XComs yet, and return whether that worked."""
        async with self._moving:
            try:
                for _ in range(len(self._pieces)):  # New ones may come as fast as these go.
                    if batch := _next_batch(self._pieces):
                        await self._join_in_xcom(batch)
            except Exception as error:  # Airflow's side can fail in any way, and that must not harm the job.
                if not self._has_warned:
                    self._log.warning(f"The output cannot be kept for the log page now. It is tried again. {error!r}")
                self._has_warned = True
                return False
            if not any(piece.packed for piece in self._pieces):
                self._is_due.clear()
            await self.delete_unused()
            return True

    async def _join_in_xcom(self, batch: list[Piece]) -> None:
        """An XCom is never changed, since the stored transcript may name it."""
        packed = [await _read(self._store, piece) for piece in batch]
        if not packed[0]:  # Airflow has wiped it, as it does between tries.
            return self._replace(batch[:1], batch[0].left_out())
        key = await self._list_new_key()
        await self._store.set(key, " ".join(packed))
        lines, size = sum(piece.lines for piece in batch), sum(piece.size for piece in batch)
        return self._replace(batch, Piece(lines=lines, size=size, key=key))

    async def _list_new_key(self) -> str:
        key, listed = KEY_PREFIX + uuid.uuid4().hex, await _listed(self._store)
        self._deleted &= listed
        await self._store.set(LIST_KEY, [*(listed - self._deleted), key])
        self._keys.add(key)
        return key

    def _replace(self, old: list[Piece], new: Piece) -> None:
        """It does nothing if some of the old pieces have been left out meanwhile."""
        ids, old_ids = [id(piece) for piece in self._pieces], [id(piece) for piece in old]
        if old_ids[0] in ids and ids[(first := ids.index(old_ids[0])) : first + len(old)] == old_ids:
            self._pieces[first : first + len(old)] = [new]


async def replay(transcript: Transcript, store: TaskReader, log: Log, log_dir: str | None) -> None:
    """Log a transcript's entries, and count what it lacks."""
    missing = 0
    log.info(BEGINNING)
    for piece in transcript.pieces:
        try:
            packed = await _read(store, piece)
        except Exception as error:
            log.warning(f"Airflow did not return a part of the output. {error!r}")
            packed = ""
        if packed and missing:
            log.warning(_gap(missing, transcript, log_dir))
        missing = 0 if packed else missing + piece.lines
        for chunk in packed.split():
            for level, text in json.loads(zlib.decompress(base64.b64decode(chunk))):
                (log.warning if level == "warning" else log.info)(text)
            await asyncio.sleep(0)
    if missing:
        log.warning(_gap(missing, transcript, log_dir))
    log.info(END)


async def discard(transcript: Transcript, store: TaskStore) -> None:
    """Delete the XComs of a transcript that has been logged, and those that its triggers left behind.

    The list is read only if the transcript names an XCom, since Airflow logs an error for one that is missing. So one
    stays if a trigger is killed before it stores its first, and the nodes then lose those lines.
    """
    if named := _keys(transcript.pieces):
        with contextlib.suppress(Exception):  # What is left goes with the task's other XComs.
            for key in (*(named | await _listed(store)), LIST_KEY):
                await store.delete(key)


def _gap(lines: int, transcript: Transcript, log_dir: str | None) -> str:
    rest = f"The triggerer's own log has them: {', '.join(transcript.whole_logs)}. Set log_dir to keep whole logs."
    rest = f"The whole log is in {log_dir}." if log_dir else rest
    shown = f"This page shows the first and the last {END_BYTES >> 20} MiB."
    return f"... {lines} lines of the live log are left out here. {shown} {rest}"


def _keep_ends(pieces: list[Piece]) -> list[Piece]:
    """Put one gap in place of the pieces that are neither in the first `END_BYTES` nor in the last."""

    def count_within(sizes: Iterable[int]) -> int:
        return 1 + sum(total < END_BYTES for total in itertools.accumulate(sizes))

    sizes = [piece.size for piece in pieces]
    first, last = count_within(sizes), len(pieces) - count_within(reversed(sizes))
    if first >= last:
        return pieces
    return [*pieces[:first], Piece(lines=sum(piece.lines for piece in pieces[first:last])), *pieces[last:]]


def _next_batch(pieces: list[Piece]) -> list[Piece]:
    """Return the pieces that make the next XCom. The one before them is among them if it has room."""
    first = next((index for index, piece in enumerate(pieces) if piece.packed), len(pieces))
    new = list(itertools.takewhile(lambda piece: piece.packed, pieces[first:]))
    if new and first and pieces[first - 1].key and pieces[first - 1].size + new[0].size <= XCOM_BYTES:
        new.insert(0, pieces[first - 1])
    totals = itertools.accumulate(piece.size for piece in new)
    return new[: max(sum(total <= XCOM_BYTES for total in totals), 1)]


def _keys(pieces: Iterable[Piece]) -> set[str]:
    return {piece.key for piece in pieces if piece.key}


async def _read(store: TaskReader, piece: Piece) -> str:
    return str(await store.get(piece.key) or "") if piece.key else piece.packed


async def _listed(store: TaskReader) -> set[str]:
    return set(await store.get(LIST_KEY) or ())
