"""Keep whole logs in an object store. Objects cannot grow, so output goes up in parts that are joined at the end."""

from __future__ import annotations

import asyncio
import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from asgiref.sync import sync_to_async

from airflow_zernel.core.facts import Lines
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Mark, Record
from airflow_zernel.core.tasks import result_of

PART_BYTES = 8 * 1024 * 1024
PART_SECONDS = 300.0
UNSAVED_BYTES = 8 * PART_BYTES
# With that much waiting, reading pauses for an upload that is younger than this. After that, lines are dropped.
SLOW_UPLOAD_SECONDS = 10.0
DRAFT = ".draft"

# Turns a URL into something with `pathlib.Path`'s methods. It, and they, may block.
Storage = Callable[[str], Any]


@dataclass(eq=False)
class _Part:
    """A run of lines without a gap. Its name says where it belongs, so parts that overlap do no harm."""

    stream: str
    node: int
    first: int
    end: int
    position: str | None
    text: bytearray = field(default_factory=bytearray)

    @property
    def name(self) -> str:
        return f"{self.node}.{''.join(filter(str.isalnum, self.stream))}.{self.first:015}.{self.end}"


class Archive:
    """Uploads one generation's output in the background, and keeps a bounded amount while the store is slow."""

    def __init__(self, record: Record, storage: Storage, log: Log) -> None:
        self._url = f"{(record.spec.log_url or '').rstrip('/')}/{record.slot}"
        self._generation, self._storage, self._log = record.generation, storage, log
        self._unsaved: list[_Part] = []  # oldest first
        self._growing: dict[str, _Part] = {}  # each stream's last part, unless its upload has begun
        self._new_bytes, self._saved_at = 0, time.monotonic()
        self._saving: asyncio.Task[None] | None = None
        self._has_dropped = self._has_warned = False

    async def add(self, batch: Lines) -> None:
        if batch.first is None:
            return
        part = self._growing.get(batch.stream)
        if not part or batch.first > part.end:
            part = _Part(batch.stream, batch.node, batch.first, batch.first, batch.position)
            self._growing[batch.stream] = part
            self._unsaved.append(part)
        new = batch.lines[part.end - batch.first :]
        text = "".join(f"[{batch.tag}] {line}\n" for line in new).encode(errors="replace")
        part.text += text
        part.end += len(new)
        self._new_bytes += len(text)
        if self._saving and self._new_bytes >= UNSAVED_BYTES:
            await asyncio.wait([self._saving], timeout=self._saved_at + SLOW_UPLOAD_SECONDS - time.monotonic())
            if not self._saving.done():
                self._drop(self._unsaved)
        is_due = self._new_bytes >= PART_BYTES or time.monotonic() - self._saved_at >= PART_SECONDS
        if is_due and not (self._saving and not self._saving.done()):
            self._start_saving()

    def hold_back(self, cursor: dict[str, Mark]) -> dict[str, Mark]:
        """Return a cursor from which a later watcher also reads again what is not uploaded yet."""
        held = dict(cursor)
        for part in reversed(self._unsaved):
            if part.stream in cursor and part.first < cursor[part.stream].lines:
                held[part.stream] = cursor[part.stream].replace(position=part.position)
        return held

    async def close(self) -> bool:
        """Join the parts into one file for each node. Return whether all that was streamed is stored."""
        if self._saving:
            await self._saving
        await self._start_saving()
        is_joined = await self._store(self._join)
        if not (is_whole := is_joined and not self._unsaved and not self._has_dropped):
            self._log.warning(f"log_dir: {self._url} lacks some of the output, so the job is not cleaned up.")
        return is_whole

    def _start_saving(self) -> asyncio.Task[None]:
        if self._saving:
            result_of(self._saving)
        self._growing, self._new_bytes, self._saved_at = {}, 0, time.monotonic()
        self._saving = asyncio.create_task(self._save([*self._unsaved]))
        return self._saving

    async def _save(self, parts: list[_Part]) -> None:
        """Upload the parts. What a store refuses is kept for the next time, within bounds."""
        if await self._store(self._upload, parts):
            self._unsaved = [part for part in self._unsaved if part not in parts]
        elif sum(len(part.text) for part in self._unsaved) > UNSAVED_BYTES:
            self._drop(parts)

    def _drop(self, parts: list[_Part]) -> None:
        """Give these lines up. The joined file counts them."""
        self._unsaved = [part for part in self._unsaved if part not in parts]
        self._growing, self._new_bytes, self._has_dropped = {}, 0, True

    async def _store(self, action: Callable[..., None], *arguments: Any) -> bool:
        # In a thread of its own, since a slow store must not hold the few that the event loop shares out.
        thread = ThreadPoolExecutor(1, "zernel-upload")
        try:
            # A store fetches its connection. Before Airflow 3.3, only asgiref's threads can ask a triggerer for one.
            await sync_to_async(action, thread_sensitive=False, executor=thread)(*arguments)
        except Exception as error:  # each store's library has its own, and none is worth a training run
            if not self._has_warned:
                self._log.warning(f"log_dir: cannot write to {self._url}: {error!r}")
            self._has_warned = True
            return False
        finally:
            thread.shutdown(wait=False)
        return True

    def _folder(self) -> Any:
        return self._storage(f"{self._url}/{self._generation}-parts")

    def _upload(self, parts: list[_Part]) -> None:
        folder = self._folder()
        folder.mkdir(parents=True, exist_ok=True)
        for part in parts:
            (folder / part.name).write_bytes(bytes(part.text))

    def _join(self) -> None:
        """A watcher that comes late finds the parts gone, or going. What it makes of the rest must replace nothing."""
        folder = self._folder()
        found = folder.iterdir() if folder.exists() else []
        parts = sorted((part for part in found if part.suffix != DRAFT), key=lambda part: part.name)
        for node, own in itertools.groupby(parts, key=lambda part: part.name.partition(".")[0]):
            draft = folder / f"{uuid.uuid4().hex}{DRAFT}"
            with draft.open("wb") as sink:
                size = sum(map(sink.write, _pieces(node, own)))
            whole = self._storage(f"{self._url}/{self._generation}-node-{node}.log")
            if not whole.exists() or whole.stat().st_size < size:
                folder.fs.mv(draft.path, whole.path)

    async def discard_parts(self) -> None:
        """Only once the generation's end is recorded: until then, another watcher may have to join them again."""
        await self._store(lambda: _remove_tree(self._folder()))


def _pieces(node: str, parts: Iterable[Any]) -> Iterator[bytes]:
    """A node's lines, each once, with the gaps counted."""
    written: dict[str, int] = {}
    for part in parts:
        _, stream, first, end = part.name.split(".")
        ahead = written.get(stream, 0) - int(first)
        if ahead < 0:
            yield f"[node {node}] ... {-ahead} lines did not reach Airflow.\n".encode()
        yield part.read_bytes().split(b"\n", max(ahead, 0))[-1]
        written[stream] = max(written.get(stream, 0), int(end))


def _remove_tree(folder: Any) -> None:
    if folder.exists():
        folder.fs.rm(folder.path, recursive=True)
