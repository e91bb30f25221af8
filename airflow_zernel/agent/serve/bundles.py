"""Packed code, kept by digest so that it is never uploaded twice."""

from __future__ import annotations

import functools
import hashlib
import os
from typing import TYPE_CHECKING

from airflow_zernel.agent.serve.disk import private_folder
from airflow_zernel.agent.serve.wire import Declined, Reply

if TYPE_CHECKING:
    from pathlib import Path


class Bundles:
    """The packed code on this host. Its methods answer the `code.*` requests."""

    def __init__(self, state: Path) -> None:
        self.folder = private_folder(state / "code")

    def path(self, digest: str) -> Path:
        return self.folder / f"{digest}.tgz"

    def size(self, digest: str) -> int | None:
        """Return None if it is not here. Asking counts as a use, and so delays its pruning."""
        try:
            os.utime(self.path(digest))
        except FileNotFoundError:
            return None
        return self.path(digest).stat().st_size

    def get(self, digest: str, offset: int, length: int) -> Reply:
        with self.path(digest).open("rb") as file:
            file.seek(offset)
            return Reply(None, file.read(length))

    def put(self, upload: str, offset: int, data: bytes) -> None:
        part = self._part(upload)
        try:
            with open(os.open(part, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.seek(offset)
                file.write(data)
        except OSError:
            part.unlink(missing_ok=True)
            raise

    def seal(self, upload: str, digest: str) -> None:
        part, content = self._part(upload), hashlib.sha256()
        if self.size(digest) is not None:
            part.unlink(missing_ok=True)
            return
        with part.open("r+b") as file:
            for block in iter(functools.partial(file.read, 2**20), b""):
                content.update(block)
            os.fsync(file.fileno())
        if not content.hexdigest().startswith(digest):
            part.unlink()
            raise Declined(f"the code arrived damaged. Check the disk that holds {self.folder}.")
        part.replace(self.path(digest))

    def _part(self, upload: str) -> Path:
        return private_folder(self.folder) / f".{upload}.part"
