"""Protects a trigger's log from two things that the triggerer does.

It closes a trigger's file as soon as the trigger ends, and drops the lines that were still on their way. It also names
the file only after the try and itself, so when a try defers again, it empties what the last trigger wrote.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import glob
import os
import time
from pathlib import Path
from typing import Any

import jinja2

from airflow_zernel.bridge import logpipe
from airflow_zernel.bridge.versions import conf

FLUSH_TIMEOUT = 60.0
TAIL_BYTES = 16 * 1024


class TriggerLogFile:
    """The file in which the triggerer keeps one trigger's log."""

    def __init__(self, trigger: Any) -> None:
        self._log, self._trigger_id = trigger.log, trigger.trigger_id
        self._try_log = _try_log(trigger.task_instance)

    async def settle(self) -> Path | None:
        """Wait until all that was logged is in the file, and return the file."""
        files = await asyncio.to_thread(_files_beside, self._try_log) if self._try_log else []
        if not files:
            return None
        marker = f"End of trigger {self._trigger_id}'s output ({os.getpid()})."
        await logpipe.room()
        self._log.info(marker)
        limit = time.monotonic() + FLUSH_TIMEOUT
        with contextlib.suppress(OSError):
            while time.monotonic() < limit:
                if found := await asyncio.to_thread(_file_with, marker, files):
                    return found
                await asyncio.sleep(0.1)
        return None

    async def set_aside(self) -> None:
        """Rename the file so that Airflow still reads it. Remote logging needs the old name, and appends anyway."""
        file = await self.settle()
        self._try_log = None
        if file and not conf.getboolean("logging", "remote_logging"):
            with contextlib.suppress(OSError):
                await asyncio.to_thread(file.rename, file.with_suffix(f".{self._trigger_id}.log"))


def _try_log(ti: Any) -> Path | None:
    """Return the worker's log. It is None under `dag.test()`, or if its name needs more than a trigger knows."""
    if ti:
        with contextlib.suppress(jinja2.TemplateError):
            name = _template().render(ti=ti, try_number=ti.try_number)
            return Path(conf.get("logging", "base_log_folder"), name).expanduser()
    return None


def _files_beside(try_log: Path) -> list[Path]:
    """Return one file for each triggerer that has served the try. A trigger is not told which is its own."""
    return list(try_log.parent.glob(f"{glob.escape(try_log.name)}.trigger.*.log"))


def _file_with(marker: str, files: list[Path]) -> Path | None:
    return next((file for file in files if marker.encode() in _tail(file)), None)


@functools.cache
def _template() -> jinja2.Template:
    template: jinja2.Template = jinja2.Template(conf.get("logging", "log_filename_template"))
    return template


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return file.read()
