"""Keep whole logs in an object store. Objects cannot grow, so output goes up in parts that are joined at the end."""

from __future__ import annotations

import itertools
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from asgiref.sync import sync_to_async

from airflow_zernel.core.facts import Lines
from airflow_zernel.core.log import Log
from airflow_zernel.core.record import Mark, Record

PART_BYTES = 8 * 1024 * 1024
PART_SECONDS = 300.0
UNSAVED_BYTES = 8 * PART_BYTES
DRAFT = ".draft"

# Turns a URL into something with `pathlib.Path`'s methods. It, and they, may block.
Storage = Callable[[str], Any]


@dataclass
class _Part:
    """A run of lines without a gap. Its name says where it belongs, so parts that overlap do no harm."""

    name: str
    position: str | None
    end: int
    text: bytearray = field(default_factory=bytearray)


class Archive:
    def __init__(self, record: Record, storage: Storage, log: Log) -> None:
        self._url = f"{(record.spec.log_url or '').rstrip('/')}/{record.slot}"
        self._generation, self._storage, self._log = record.generation, storage, log
        self._unsaved: dict[str, list[_Part]] = {}
        self._size, self._saved_at = 0, time.monotonic()
        self._has_dropped = self._has_warned = False

    async def add(self, batch: Lines) -> None:
        if batch.first is None:
            return
        parts = self._unsaved.setdefault(batch.stream, [])
        if not parts or batch.first > parts[-1].end:
            stream = "".join(filter(str.isalnum, batch.stream))
            parts.append(_Part(f"{batch.node}.{stream}.{batch.first:015}", batch.position, batch.first))
        new = batch.lines[parts[-1].end - batch.first :]
        text = "".join(f"[{batch.tag}] {line}\n" for line in new).encode(errors="replace")
        parts[-1].text += text
        parts[-1].end += len(new)
        self._size += len(text)
        if self._size >= PART_BYTES or time.monotonic() - self._saved_at >= PART_SECONDS:
            await self._save()

    def hold_back(self, cursor: dict[str, Mark]) -> dict[str, Mark]:
        """A cursor from which a later watcher also reads again what is not uploaded yet."""
        held = dict(cursor)
        for stream, (oldest, *_) in self._unsaved.items():
            if stream in cursor and int(oldest.name.rpartition(".")[2]) < cursor[stream].lines:
                held[stream] = cursor[stream].replace(position=oldest.position)
        return held

    async def close(self) -> bool:
        """Join the parts into one file for each node. Return whether all that was streamed is stored."""
        await self._save()
        is_joined = await self._store(self._join)
        if not (is_whole := is_joined and not self._unsaved and not self._has_dropped):
            self._log.warning(f"log_dir: {self._url} lacks some of the output, so the job is not cleaned up.")
        return is_whole

    async def _save(self) -> None:
        """What a store refuses is kept for the next time, within bounds."""
        parts = [part for parts in self._unsaved.values() for part in parts]
        is_stored = await self._store(self._upload, parts)
        if is_stored or sum(len(part.text) for part in parts) > UNSAVED_BYTES:
            self._unsaved, self._has_dropped = {}, self._has_dropped or not is_stored
        self._size, self._saved_at = 0, time.monotonic()

    async def _store(self, action: Callable[..., None], *arguments: Any) -> bool:
        try:
            # A store fetches its connection. Before Airflow 3.3, only asgiref's threads can ask a triggerer for one.
            await sync_to_async(action, thread_sensitive=False)(*arguments)
        except Exception as error:  # each store's library has its own, and none is worth a training run
            if not self._has_warned:
                self._log.warning(f"log_dir: cannot write to {self._url}: {error!r}")
            self._has_warned = True
            return False
        return True

    def _folder(self) -> Any:
        return self._storage(f"{self._url}/{self._generation}-parts")

    def _upload(self, parts: list[_Part]) -> None:
        folder = self._folder()
        folder.mkdir(parents=True, exist_ok=True)
        for part in parts:
            (folder / f"{part.name}.{part.end}").write_bytes(bytes(part.text))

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
