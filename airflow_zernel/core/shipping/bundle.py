"""Packs the code that a job ships. The same files always give the same bytes, so a digest can name them."""

from __future__ import annotations

import gzip
import hashlib
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from pathspec import GitIgnoreSpec

from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.text import read_text

NEVER_SHIPPED = frozenset({".git", ".env", "__pycache__"})
IGNORE_FILES = (".gitignore", ".zernelignore")
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


@dataclass(frozen=True)
class Bundle:
    """A gzipped tar file. `work/` becomes the working directory, and `script/` holds a script shipped alone."""

    path: Path
    digest: str
    size: int
    files: int


def pack(members: dict[str, Path], destination: Path, limit: int) -> Bundle:
    """Pack files under the given names, and give up as soon as the result is over `limit` bytes."""
    with destination.open("wb") as file:
        sink = _LimitedSink(file, limit, members)
        with (
            gzip.GzipFile(fileobj=sink, filename="", mode="wb", compresslevel=3, mtime=0) as packed,
            tarfile.open(fileobj=packed, mode="w") as tar,
        ):
            for name, path in sorted(members.items()):
                _add(tar, name, path)
    return Bundle(destination, sink.hash.hexdigest()[:32], sink.size, len(members))


def _add(tar: tarfile.TarFile, name: str, path: Path) -> None:
    try:
        with path.open("rb") as content:
            stat = os.fstat(content.fileno())
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = stat.st_size, 0o755 if stat.st_mode & 0o100 else 0o644
            tar.addfile(entry, content)
    except PermissionError:
        raise BadSpec(f"code: {path} cannot be read. Change its permissions, or name it in .zernelignore.") from None


class _LimitedSink:
    def __init__(self, file: BinaryIO, limit: int, members: dict[str, Path]) -> None:
        self.hash, self.size = hashlib.sha256(), 0
        self._file, self._limit, self._members = file, limit, members

    def write(self, data: bytes) -> int:
        self.size += len(data)
        if self.size > self._limit:
            sizes = sorted(((path.stat().st_size, name) for name, path in self._members.items()), reverse=True)
            largest = ", ".join(f"{name.partition('/')[2]} ({size / 2**20:.1f} MiB)" for size, name in sizes[:3])
            raise BadSpec(
                f"code is larger than this target's limit of {self._limit // 2**20} MiB after compression. The largest "
                f"files are {largest}. Name data and weights in .zernelignore, or put the code on the nodes and "
                "use cwd=."
            )
        self.hash.update(data)
        return self._file.write(data)

    def flush(self) -> None:
        self._file.flush()


def shipped_files(root: Path) -> dict[str, Path]:
    """Return the files of a folder that are shipped, by their relative names. Links are followed."""
    return {path.relative_to(root).as_posix(): path for path in _walk(root, [], frozenset())}


def _walk(folder: Path, rules: list[tuple[Path, GitIgnoreSpec]], above: frozenset[Path]) -> Iterator[Path]:
    if folder.resolve() in above:
        return
    own = [folder / name for name in IGNORE_FILES if (folder / name).is_file()]
    lines = [line for file in own for line in read_text(file, f"code: {file}", errors="surrogateescape").splitlines()]
    try:
        rules = [(folder, GitIgnoreSpec.from_lines(lines)), *rules] if lines else rules
    except ValueError as error:
        raise BadSpec(f"code: {' or '.join(map(str, own))} has a pattern that cannot be read: {error}") from None
    for path in folder.iterdir():
        if path.name in NEVER_SHIPPED or _is_ignored(path, rules):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / marker).exists() for marker in ENVIRONMENT_MARKERS):
            yield from _walk(path, rules, above | {folder.resolve()})


def _is_ignored(path: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> bool:
    """As in git, the nearest ignore file with a matching pattern decides."""
    for folder, spec in rules:
        verdict = spec.check_file(path.relative_to(folder).as_posix() + ("/" if path.is_dir() else "")).include
        if verdict is not None:
            return verdict
    return False
