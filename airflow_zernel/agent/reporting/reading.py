"""Read steps, metrics and dashboards' addresses from the output of a script that reports none."""

from __future__ import annotations

import contextlib
import math
import re

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
TRAINER_LOG = re.compile(r"\{'(?:loss|eval_\w+|train_runtime)': .*\}")
TRAINER_ITEM = re.compile(r"'([^']+)': '?([^,'}]+)")
# The Trainer's bars have no description, unlike those for downloads, shards and datasets.
BARE_BAR = re.compile(r"\s*\d+%\|[^|]*\| *(\d{1,18})/(\d{1,18}) \[")
URL = r"(https?://[^\s'\"<>]{1,1990})"
DASHBOARDS = {
    "mlflow": re.compile(rf"View run .*at: (?=\S*/experiments/){URL}"),
    "wandb": re.compile(rf"wandb: .*View run .*?at:? {URL}"),
    "tensorboard": re.compile(rf"(?i)tensorboard\b.* at:? {URL}"),
}


def number(text: str) -> float | None:
    for kind in (int, float) if len(text) <= 18 else (float,):
        with contextlib.suppress(ValueError):
            return kind(text.rstrip(",;"))
    return None


def dashboards(line: str) -> dict[str, str]:
    if "://" not in line:
        return {}
    line = COLOUR.sub("", line)
    return {name: match[1] for name, pattern in DASHBOARDS.items() if (match := pattern.search(line))}


class MetricParser:
    """Of one rank's lines. The step comes among the metrics, as "step"."""

    def __init__(self, patterns: dict[str, re.Pattern[str]]) -> None:
        self._patterns = patterns
        self._bar: tuple[int, int] | None = None  # the place and the length of the last one drawn
        self._steps: int | None = None  # the length of the Trainer's bar for training
        self.evaluated = 0  # moves with the Trainer's other bars, during which the step stands still
        self.misread: dict[str, str] = {}  # what a pattern caught in place of a number

    def read(self, line: str) -> dict[str, float]:
        line = COLOUR.sub("", line) if "\x1b" in line else line
        values = self._read_bar(line) if "%|" in line else {}
        if "{'" in line:
            values.update(self._read_trainer_log(line))
        for name, pattern in self._patterns.items():
            if (match := pattern.search(line)) and match[1] is not None:
                if (value := number(match[1])) is None:
                    self.misread.setdefault(name, match[1])
                else:
                    values[name] = value
        return values

    def _read_bar(self, line: str) -> dict[str, float]:
        match = BARE_BAR.match(line)
        if not match or "step" in self._patterns:
            return {}
        before, self._bar = self._bar, (int(match[1]), int(match[2]))
        if self._bar[1] == self._steps:
            return {"step": self._bar[0]}
        self.evaluated += self._steps is not None and self._bar != before
        return {}

    def _read_trainer_log(self, line: str) -> dict[str, float]:
        match = TRAINER_LOG.search(line)
        if not match or "'epoch'" not in match[0]:
            return {}
        items = ((name, number(text)) for name, text in TRAINER_ITEM.findall(match[0]))
        values = {name: value for name, value in items if value is not None}
        if "loss" in values and self._bar:
            self._steps, values["step"] = self._bar[1], self._bar[0]
        if values.get("loss") == 0 and math.isnan(values.get("grad_norm", 0)):
            values["loss"] = math.nan  # the Trainer leaves NaN out of its average, and so shows 0
        return values
