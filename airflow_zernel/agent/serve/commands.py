"""Put a question to another program, which may hang."""

from __future__ import annotations

import subprocess
from typing import Any, NamedTuple


class Answer(NamedTuple):
    code: int
    output: str
    errors: str

    @property
    def complaint(self) -> str:
        """Its last words, on one line."""
        return " ".join((self.output + self.errors).split())[-300:]


def ask(command: list[str], patience: float = 25, **options: Any) -> Answer | None:
    """None if it hangs. `subprocess.run` would wait for it even so, and a process in a faulty driver never dies."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE, errors="replace", **options
    )
    try:
        output, errors = process.communicate(timeout=patience)
    except subprocess.TimeoutExpired:
        process.kill()
        return None
    return Answer(process.returncode, output, errors)
