"""Tell the user at the first save whether a restart could use it, and not days later at a fault."""

from __future__ import annotations

import contextlib
import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_zernel.agent.checkpoints import advice, search
from airflow_zernel.agent.checkpoints.names import NO_CHECKPOINT
from airflow_zernel.agent.placeholders import uses

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.checkpoints.directory import CheckpointDir
    from airflow_zernel.agent.checkpoints.series import Sorted
    from airflow_zernel.agent.checkpoints.survey import Survey
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.reporting.warner import Warner

SETTLE_SECONDS = 3.0  # a save that is under way may yet become one that we know
MAX_FILES_EXAMINED = 10_000


class Announcer:
    """Logs what the first saves were taken for, and warns of those that a restart could not use, each only once."""

    def __init__(self, plan: Plan, directory: CheckpointDir, warn: Warner, say: Callable[[str], None]) -> None:
        self._plan, self._directory, self._warn, self._say = plan, directory, warn, say
        self._has_recognised = self._has_passed_over = self._has_warned = False
        self._unknown_file: tuple[object, float] = None, 0  # a file with its time, and since when it has had that

    def recognised(self, path: str, layout: str, step: int | None) -> None:
        if not self._has_recognised:
            self._has_recognised = True
            self._say(f"Recognised the checkpoint {path} ({layout}{'' if step is None else f', step {step}'}).")
        if step is None and uses("checkpoint_step", self._plan.resume_args):
            self._warn.once("no step", f"a restart would fail: {advice.no_step(path)}")

    def review(self, survey: Survey, saved: Sorted, *, is_last: bool) -> None:
        starts = self._directory.starts
        if survey.is_cut:
            self._warn.once("search cut", advice.SEARCH_CUT)
        shared = next((each for each in survey.everything if survey.writer_of(each) == "shared"), None)
        if other := starts.other_job_now() or (shared and starts.other_job_at(shared.written)):
            self._warn.once("shared folder", advice.shared_folder(other))
        elif saved.rivals:
            self._warn_of_rivals(saved, is_last)
        elif not self._has_recognised:
            self._look_for_unknown_files(saved, is_last)
        elif saved.passed_over and not self._has_passed_over:
            self._has_passed_over = True
            self._say(
                f"{saved.passed_over[0].source} is not taken for a checkpoint. checkpoint_pattern can change that."
            )

    def _warn_of_rivals(self, saved: Sorted, is_last: bool) -> None:
        """A file shows what it holds only once it is whole. One that can be returned matters only to a restart."""
        if not saved.chosen if is_last else all(each.is_whole() for each in saved.rivals):
            uses = "resumed from" if saved.chosen else "resumed from or returned"
            self._warn.once("rivals", f"no checkpoint can be {uses}: {advice.rivals(saved.rivals)}")

    def _look_for_unknown_files(self, saved: Sorted, is_last: bool) -> None:
        # A save in a known layout, or one that only waits to be seen finished, is not unknown, however long it takes.
        is_known = saved.chosen and (not self._plan.checkpoint_pattern or saved.chosen[0].unproven())
        if self._has_warned or is_known or not (file := self._first_saved_file()):
            return
        if self._unknown_file[0] != file:
            self._unknown_file = file, time.monotonic()
        if is_last or time.monotonic() - self._unknown_file[1] >= SETTLE_SECONDS:
            self._has_warned = True
            self._warn.once("unrecognised", advice.unrecognised(file[1], self._directory.folder, self._plan))

    def _first_saved_file(self) -> tuple[int, Path] | None:
        """Return the time and the path of this start's oldest file that could be part of a checkpoint."""
        files = []
        for entry in itertools.islice(search.walk(self._directory.folder), MAX_FILES_EXAMINED):
            with contextlib.suppress(OSError):
                if not NO_CHECKPOINT.fullmatch(entry.name) and entry.is_file():
                    files.append((entry.stat().st_mtime_ns, Path(entry)))
        return min((file for file in files if file[0] >= self._directory.starts.began), default=None)
