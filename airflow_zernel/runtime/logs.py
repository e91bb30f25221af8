"""Put what the core has to say into a task's log."""

from __future__ import annotations

from typing import Any

from airflow_zernel.core.backend import Say


def say_to(log: Any) -> Say:
    def say(text: str) -> None:
        warning = text.removeprefix("WARNING: ")
        (log.info if warning == text else log.warning)("%s", warning)

    return say
