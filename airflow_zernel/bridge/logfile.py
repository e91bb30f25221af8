"""Protects a trigger's log from three things that the triggerer does.

It closes a trigger's file as soon as the trigger ends, and drops the lines that were still on their way. It names the
file only after the try and itself, so when a try defers again, it empties what the last trigger wrote. And with remote
logging it reads the whole file into memory, to upload it.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import glob
import json
import os
import socket
import time
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import jinja2

from airflow_zernel.bridge import logpage, logpipe
from airflow_zernel.bridge.versions import conf, redact

FLUSH_TIMEOUT = 60.0
TAIL_BYTES = 16 * 1024
MAX_FILES = 8
UNKNOWN = "\0"  # in a file's name, for what a trigger is not told, such as the run's date


class TriggerLogFile:
    """The file in which the triggerer keeps one trigger's log. Only the first call that closes it does anything."""

    def __init__(self, trigger: Any) -> None:
        self._log, self._trigger_id = trigger.log, trigger.trigger_id
        self._try_log = _try_log(trigger.task_instance)

    @property
    def place(self) -> str:
        """Its machine and folder, for people."""
        folder = (logpage.log_folder() / (self._try_log or "x")).parent
        return f"{socket.gethostname()}:{str(folder).replace(UNKNOWN, '*')}"

    async def close(self) -> Path | None:
        """Wait until all that was logged is in the file, and return the file."""
        try_log, self._try_log = self._try_log, None
        with contextlib.suppress(OSError):
            if try_log is None or not await asyncio.to_thread(_files_beside, try_log):
                return None
            marker = f"End of trigger {self._trigger_id}'s output ({os.getpid()})."
            await logpipe.room()
            self._log.info(marker)
            limit = time.monotonic() + FLUSH_TIMEOUT
            while time.monotonic() < limit:
                if found := await asyncio.to_thread(_file_with, marker, try_log):
                    return found
                await asyncio.sleep(0.1)
        return None

    async def set_aside(self) -> None:
        """Close the file, and rename it so that the page still reads it and the next trigger leaves it alone."""
        if file := await self.close():
            with contextlib.suppress(OSError):
                await asyncio.to_thread(file.rename, file.with_suffix(f".{self._trigger_id}.log"))

    async def replace(self, entries: Entries) -> None:
        """Close the file, and have the triggerer upload these entries in its place. It stays on the disk."""

        def swap(file: Path) -> None:
            file.rename(file.with_name(f"whole-{self._trigger_id}-{file.name}"))
            file.write_text("".join(map(entries.as_json, entries)), encoding="ascii")

        if file := await self.close():
            with contextlib.suppress(OSError):
                await asyncio.to_thread(swap, file)


class Entries(list[tuple[str, str]]):
    """A `Log` that collects the entries for a log file."""

    def info(self, text: str, /) -> None:
        self.append(("info", text))

    def warning(self, text: str, /) -> None:
        self.append(("warning", text))

    @staticmethod
    def as_json(entry: tuple[str, str]) -> str:
        now = datetime.now(timezone.utc).isoformat().replace("+00:00", "Z")
        return json.dumps({"timestamp": now, "level": entry[0], "event": redact(entry[1])}) + "\n"


class _Unknown(jinja2.ChainableUndefined):
    def __str__(self) -> str:
        return UNKNOWN

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self


def _try_log(ti: Any) -> str | None:
    """Return the name of the worker's file, below the log folder. It is None under `dag.test()`."""
    if ti:
        with contextlib.suppress(jinja2.TemplateError):
            return _template().render(ti=ti, try_number=ti.try_number)
    return None


def _files_beside(try_log: str) -> list[Path]:
    """Return one file for each triggerer that has served the try, newest first. A trigger is not told which is its."""
    pattern = glob.escape(f"{logpage.log_folder() / try_log}").replace(UNKNOWN, "*")
    return sorted(map(Path, glob.glob(f"{pattern}.trigger.*.log")), key=os.path.getmtime, reverse=True)[:MAX_FILES]


def _file_with(marker: str, try_log: str) -> Path | None:
    return next((file for file in _files_beside(try_log) if marker.encode() in _tail(file)), None)


@functools.cache
def _template() -> jinja2.Template:
    template: jinja2.Template = jinja2.Template(conf.get("logging", "log_filename_template"), undefined=_Unknown)
    return template


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return file.read()
