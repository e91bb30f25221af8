"""The rules for the arguments that are about checkpoints."""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from airflow_zernel.agent.launchers import LAUNCHERS
from airflow_zernel.agent.placeholders import uses
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.model import Name, one_or_more
from airflow_zernel.core.spec import Spec

MAX_ITEMS, MAX_LENGTH, MAX_WILDCARDS = 64, 1024, 3
EXAMPLE = "such as 'model_{step}.ubj'"


def _pattern_item(item: str) -> str:
    path = PurePosixPath(item.strip().removeprefix("{checkpoint_dir}/"))
    bare = re.sub(r"\{(step|rank)\}", "\0", str(path))
    if path.is_absolute() or ".." in path.parts or str(path).startswith("~/") or "://" in item:
        raise ValueError(f"should be a path below checkpoint_dir, {EXAMPLE}")
    if len(item) > MAX_LENGTH:
        raise ValueError(f"should have at most {MAX_LENGTH} characters")
    if re.search(r"[{}]", bare):
        raise ValueError(f"takes only {{step}}, {{rank}} and *, {EXAMPLE}. Leading zeros match by themselves")
    if "**" in bare or any(part.count("*") > MAX_WILDCARDS for part in path.parts):
        raise ValueError(f"takes one * for each folder, and at most {MAX_WILDCARDS} in one name")
    if "\0\0" in bare:
        raise ValueError("should have something between its numbers, or they cannot be told apart")
    if not path.parts:
        raise ValueError(f"should name a file or a folder below checkpoint_dir, {EXAMPLE}")
    return str(path)


CheckpointPattern = Annotated[
    list[Annotated[Name, AfterValidator(_pattern_item)]], Field(max_length=MAX_ITEMS), BeforeValidator(one_or_more)
]


def check_checkpoints(spec: Spec) -> None:
    if not spec.checkpoint_dir:
        _check_unused(spec)
    if not (pattern := spec.checkpoint_pattern):
        return
    if not spec.checkpoint_folder:
        raise BadSpec("checkpoint_pattern: only a checkpoint_dir on a disk is searched. Use training.checkpoint(url).")
    if uses("checkpoint_step", spec.resume_args) and not uses("step", pattern):
        raise BadSpec("resume_args: {checkpoint_step} needs a checkpoint_pattern with {step}.")
    if "{rank}" in pattern[0]:
        starts_own_ranks = LAUNCHERS[spec.launcher_name].module is None and spec.processes > 1
        for_one_rank = [*spec.args, *spec.resume_args, *spec.env.values()] if starts_own_ranks else []
        if uses("checkpoint", [*spec.files.values(), *(spec.command or ()), *for_one_rank]):
            raise BadSpec(
                "checkpoint_pattern: its first item has {rank}, so each rank has its own {checkpoint}, but here all "
                "would get the same. Put a file or a folder without {rank} first, or use {checkpoint_step}."
            )


def _check_unused(spec: Spec) -> None:
    if uses("checkpoint_dir", [*spec.args, *(spec.command or ()), *spec.env.values(), *spec.files.values()]):
        raise BadSpec("checkpoint_dir: set it, since args, env or files use {checkpoint_dir}.")
    given = {
        "resume_args": spec.resume_args,
        "resume": spec.resume == "always",
        "checkpoint_pattern": spec.checkpoint_pattern,
    }
    for name in filter(given.get, given):
        raise BadSpec(f"{name}: set checkpoint_dir too, or there is never a checkpoint to resume from.")
