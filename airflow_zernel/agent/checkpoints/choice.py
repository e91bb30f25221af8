"""The checkpoint that a start continues from, in the form in which nodes offer it to each other."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from airflow_zernel.agent.checkpoints.checkpoint import Checkpoint


class Choice(NamedTuple):
    """It travels as JSON."""

    path: str
    step: int | None = None
    rank_paths: dict[str, str] | None = None  # in place of `path`, where each rank has a file of its own
    saved_at: tuple[int, float] | None = None  # the generation of this job that wrote it, and seconds after its launch

    def path_for(self, rank: int | None) -> str:
        return (self.rank_paths or {}).get(str(rank), self.path)


def fingerprint(checkpoint: Checkpoint) -> str:
    """Return a text that is equal on two disks only for checkpoints of the same step."""
    if checkpoint.rank_paths or (checkpoint.step is not None and not checkpoint.is_file):
        return f"step {checkpoint.step}" + ("" if checkpoint.rank_paths else f" {checkpoint.path}")
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, [checkpoint.source, *checkpoint.source.rglob("*")])):
        if not any(part.startswith(".zernel") for part in file.relative_to(checkpoint.source).parts):
            with file.open("rb") as source:
                while block := source.read(2**20):
                    digest.update(block)
    return f"{digest.hexdigest()} {checkpoint.path}"
