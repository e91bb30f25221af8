"""What a training task raises. The types let a `retry_policy` tell a script's faults from a machine's."""

from __future__ import annotations

from typing import Any

__all__ = ["InfrastructureFailed", "ScriptFailed", "TrainingFailed"]


class TrainingFailed(Exception):
    """The job did not succeed. `diagnosis` has the `cause`, `rank`, `host`, `message` and `advice`."""

    def __init__(self, message: str, diagnosis: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis or {}


class ScriptFailed(TrainingFailed):
    """The fault lies in the script, its arguments or what it asked for, so it will probably happen again."""


class InfrastructureFailed(TrainingFailed):
    """The fault lies in a machine, the network or the cluster."""
