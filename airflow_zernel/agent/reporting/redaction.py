"""Keep secrets out of everything that leaves the node."""

from __future__ import annotations

import re
from typing import Any

from airflow_zernel.agent.reporting.spellings import spellings

MASK = "***"
MIN_PIECE = 4  # a shorter line of a many-line secret is hidden only where it is a whole line of the output too
MIN_DISTINCT = 8  # a shorter secret may be part of a metric's name, or equal its value, by chance


class Redactor:
    """Replaces each secret with a mask, in text and in JSON values."""

    def __init__(self, secrets: list[str]) -> None:
        self._secrets = {secret.strip() for secret in secrets} - {""}
        # The output comes in reads of any size, so each line of a secret has to be known by itself.
        lines = {line.strip() for secret in self._secrets for line in secret.splitlines()}
        lines = {line for line in lines if re.search(r"\w", line) or len(line) >= MIN_DISTINCT}
        pieces = self._secrets | {line for line in lines if len(line) >= MIN_PIECE}
        short = "|".join(map(re.escape, lines - pieces))
        self._short_lines = re.compile(rf"(?m)^[ \t]*(?:{short})[ \t]*(?=\r?\n)") if short else None
        # No quoting changes a run of letters and digits. So a text without it is spared the search for each spelling.
        self._pieces = [(_longest_word(piece), sorted(spellings(piece), key=len, reverse=True)) for piece in pieces]
        self.longest = max((len(spelt[0]) for _, spelt in self._pieces), default=0)

    def text(self, text: str, min_length: int = 0) -> str:
        found = [spelling for word, spelt in self._pieces if word in text for spelling in spelt]
        for spelling in sorted(found, key=len, reverse=True):
            if len(spelling) >= min_length:
                text = text.replace(spelling, MASK)
        return self._short_lines.sub(MASK, text) if self._short_lines else text

    def data(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.text(value)
        if isinstance(value, list):
            return [self.data(item) for item in value]
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        is_secret = isinstance(value, int) and str(value) in self._secrets and len(str(value)) >= MIN_DISTINCT
        return MASK if is_secret else value

    def metric_name(self, name: str) -> str:
        """A login such as "train" must not rename the metric `train_loss`."""
        return self.text(name, min_length=MIN_DISTINCT)


def _longest_word(text: str) -> str:
    return max(re.findall("[A-Za-z0-9]+", text), key=len, default="")
