"""Recognise the checkpoints of known frameworks by their files."""

from __future__ import annotations

import json
import os
import re
from typing import TYPE_CHECKING

from airflow_zernel.agent.checkpoints import formats
from airflow_zernel.agent.checkpoints.checkpoint import Checkpoint

if TYPE_CHECKING:
    from pathlib import Path

TRAINER_FOLDER = re.compile(r"checkpoint-(\d+)")
TRAINER_PART = re.compile(r"(adapter_)?config\.json|train(er|ing)_.*|.*\.safetensors|pytorch_model.*|global_step\d+")


def recognise(path: Path, names: list[str] | None = None) -> Checkpoint | None:
    """`names` is the folder's listing, if the caller has it. This reads little, and may raise `OSError`."""
    if names is None and not path.is_dir():
        if not formats.is_torch_file(path):
            return None
        return Checkpoint(path, path, "torch.save", _written(path), None, lambda: bool(formats.is_whole(path)), True)
    names = os.listdir(path) if names is None else names
    if (match := TRAINER_FOLDER.fullmatch(path.name)) and any(map(TRAINER_PART.fullmatch, names)):
        written = _written(path / "trainer_state.json" if "trainer_state.json" in names else path)
        return Checkpoint(path, path, "Hugging Face Trainer", written, int(match[1]), lambda: _is_whole_trainer(path))
    if any(name.endswith(".distcp") for name in names):
        written = _written(path / ".metadata" if ".metadata" in names else path)
        return Checkpoint(path, path, "torch.distributed.checkpoint", written, None, lambda: _is_whole_dcp(path))
    return None


def _written(path: Path) -> int:
    return path.stat().st_mtime_ns


def _has_whole_files(folder: Path) -> bool:
    """After a power cut, a small file that was written last can be whole while a large one before it is not."""
    return all(formats.is_whole(file) is not False for file in folder.rglob("*") if file.is_file())


def _is_whole_trainer(folder: Path) -> bool:
    """Rank 0 writes the Trainer's state last, but does not wait for the other ranks' random states."""
    return "global_step" in json.loads((folder / "trainer_state.json").read_bytes()) and _has_whole_files(folder)


def _is_whole_dcp(folder: Path) -> bool:
    """The metadata comes after every shard. A newer shard belongs to a save that was overwriting this one."""
    finished = _written(folder / ".metadata")
    return all(_written(shard) <= finished for shard in folder.glob("*.distcp")) and _has_whole_files(folder)
