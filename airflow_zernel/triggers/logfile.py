"""Guard a trigger's log against two habits of the triggerer.

It closes a trigger's file as soon as the trigger ends, and drops the lines that were still on their way. And it names
the file after the try and itself, so when a try defers again, it empties what the last trigger wrote.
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

from airflow_zernel.compat import conf
from airflow_zernel.triggers import logpipe

PATIENCE = 60.0
TAIL_BYTES = 16 * 1024


class LogFile:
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
        limit = time.monotonic() + PATIENCE
        with contextlib.suppress(OSError):
            while time.monotonic() < limit:
                if found := await asyncio.to_thread(_file_that_says, marker, files):
                    return found
                await asyncio.sleep(0.1)
        return None

    async def set_aside(self) -> None:
        """Under a name that Airflow still reads. Remote logging needs the old one, and appends to what it has."""
        file = await self.settle()
        self._try_log = None
        if file and not conf.getboolean("logging", "remote_logging"):
            with contextlib.suppress(OSError):
                await asyncio.to_thread(file.rename, file.with_suffix(f".{self._trigger_id}.log"))


def _try_log(ti: Any) -> Path | None:
    """The worker's log. None under `dag.test()`, and for a template that needs more than a trigger knows."""
    if ti:
        with contextlib.suppress(jinja2.TemplateError):
            name = _template().render(ti=ti, try_number=ti.try_number)
            return Path(conf.get("logging", "base_log_folder"), name).expanduser()
    return None


def _files_beside(try_log: Path) -> list[Path]:
    """One for each triggerer that has served the try. A trigger is not told which is its own."""
    return list(try_log.parent.glob(f"{glob.escape(try_log.name)}.trigger.*.log"))


def _file_that_says(marker: str, files: list[Path]) -> Path | None:
    return next((file for file in files if marker.encode() in _tail(file)), None)


@functools.cache
def _template() -> jinja2.Template:
    template: jinja2.Template = jinja2.Template(conf.get("logging", "log_filename_template"))
    return template


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return file.read()
