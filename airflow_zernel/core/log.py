"""The log that the core and the backends write to: a task's log, or the command's standard error."""

from __future__ import annotations

from typing import Protocol


class Log(Protocol):
    """Takes whole sentences for people. Airflow's loggers fit it as they are."""

    def info(self, text: str, /) -> None: ...

    def warning(self, text: str, /) -> None: ...


class NoLog:
    """A `Log` that drops everything."""

    def info(self, text: str, /) -> None:
        pass

    def warning(self, text: str, /) -> None:
        pass


class WarningList(NoLog):
    """A `Log` that keeps the warnings, for whoever shows them in another form."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def warning(self, text: str, /) -> None:
        self.warnings.append(text)
