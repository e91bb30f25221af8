"""Keep secrets out of everything that leaves the node."""

from __future__ import annotations

import json
from typing import Any

MASK = "***"
MIN_PIECE = 8  # a shorter line of a many-line secret, such as "}", is not secret by itself


class Redactor:
    """Replaces each secret with a mask, in text and in JSON values."""

    def __init__(self, secrets: list[str]) -> None:
        spellings = {spelling for secret in secrets for spelling in _spellings(secret) if spelling}
        self._spellings = sorted(spellings, key=len, reverse=True)
        self.longest = max(map(len, spellings), default=0)

    def text(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, MASK)
        return text

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        return value


def _spellings(secret: str) -> list[str]:
    """Return the secret as `print`, `repr`, JSON and a shell's `set` show it. OutputReader is redacted line by line."""
    secret = secret.strip()
    lines = [line.strip() for line in secret.splitlines()]
    pieces = [line for line in lines if len(lines) == 1 or len(line) >= MIN_PIECE]
    quoted = [repr(secret)[1:-1], json.dumps(secret)[1:-1], json.dumps(secret, ensure_ascii=False)[1:-1]]
    return [*pieces, *quoted, *(piece.replace("'", "'\\''") for piece in pieces)]
