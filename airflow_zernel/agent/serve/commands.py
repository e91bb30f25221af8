"""Run another program, which may hang."""

from __future__ import annotations

import subprocess
from typing import Any, NamedTuple


class CommandResult(NamedTuple):
    """The exit code and the output of a program."""

    code: int
    output: str
    errors: str

    @property
    def last_output(self) -> str:
        """The end of its output, on one line."""
        return " ".join((self.output + self.errors).split())[-300:]


def run_command(command: list[str], timeout: float = 25, **options: Any) -> CommandResult | None:
    """Return None if it hangs. `subprocess.run` would still wait, and a process in a faulty driver never dies."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace", **options
    )
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        return None
    return CommandResult(process.returncode, output, errors)
