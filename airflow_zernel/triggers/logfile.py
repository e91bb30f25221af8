"""Guard a trigger's log against two habits of the triggerer.

It closes a trigger's file as soon as the trigger ends, and drops the lines that were still on their way. And it names
the file after the try and itself, so when a try defers again, it empties what the last trigger wrote.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import time
from pathlib import Path
from typing import Any

import jinja2

from airflow_zernel.compat import conf

PATIENCE = 60.0
TAIL_BYTES = 16 * 1024


class LogFile:
    def __init__(self, trigger: Any) -> None:
        self._log, self._trigger_id = trigger.log, trigger.trigger_id
        self._path = _path_of(trigger)

    async def settle(self) -> None:
        """Wait until all that was logged is in the file."""
        if not self._path:
            return
        marker = f"Trigger {self._trigger_id} has no more to say."
        self._log.info(marker)
        limit = time.monotonic() + PATIENCE
        with contextlib.suppress(OSError):
            while marker.encode() not in await asyncio.to_thread(_tail, self._path) and time.monotonic() < limit:
                await asyncio.sleep(0.1)

    async def set_aside(self) -> None:
        """Under a name that Airflow still reads. Remote logging needs the old one, and appends to what it has."""
        await self.settle()
        path, self._path = self._path, None
        if path and not conf.getboolean("logging", "remote_logging"):
            with contextlib.suppress(OSError):
                await asyncio.to_thread(path.rename, path.with_suffix(f".{self._trigger_id}.log"))


def _path_of(trigger: Any) -> Path | None:
    """None under `dag.test()`, and for a template that needs more of the task than a trigger knows."""
    ti, triggerer = trigger.task_instance, getattr(trigger, "triggerer_job_id", None)
    if ti and triggerer:
        with contextlib.suppress(jinja2.TemplateError):
            name = _template().render(ti=ti, try_number=ti.try_number)
            return Path(conf.get("logging", "base_log_folder"), f"{name}.trigger.{triggerer}.log").expanduser()
    return None


@functools.cache
def _template() -> jinja2.Template:
    template: jinja2.Template = jinja2.Template(conf.get("logging", "log_filename_template"))
    return template


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - TAIL_BYTES, 0))
        return file.read()
