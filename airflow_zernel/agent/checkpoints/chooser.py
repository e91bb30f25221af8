"""Choose the one checkpoint from which every rank of every node continues, or say why there is none."""

from __future__ import annotations

import contextlib
import os
import time
from concurrent.futures import wait
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_zernel.agent import threads
from airflow_zernel.agent.checkpoints import advice, names, series
from airflow_zernel.agent.checkpoints.candidates import Ambiguous, find_whole
from airflow_zernel.agent.checkpoints.choice import Choice
from airflow_zernel.agent.checkpoints.declarations import is_url
from airflow_zernel.agent.placeholders import uses
from airflow_zernel.agent.stop_signal import CannotStart

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.checkpoints.checkpoint import Checkpoint
    from airflow_zernel.agent.checkpoints.directory import CheckpointDir
    from airflow_zernel.agent.checkpoints.gathering import Gathered
    from airflow_zernel.agent.peers.coordinator import Coordinator
    from airflow_zernel.agent.plan import Plan

    Gather = Callable[[], Gathered]

VISIBILITY_TIMEOUT = 3.0  # a network file system may take a moment to show a new file


class CheckpointChooser:
    """Agrees with the other nodes on a checkpoint. Only node 0 explains the choice in the log."""

    def __init__(
        self,
        plan: Plan,
        node: int,
        directory: CheckpointDir | None,
        coordinator: Coordinator,
        say: Callable[[str], None],
    ) -> None:
        self._plan, self._node, self._directory, self._coordinator = plan, node, directory, coordinator
        self._say = say if node == 0 else lambda text: None
        self.starts_over = False  # for certain. A script may find a checkpoint that we do not know.

    def prepare(self) -> bool:
        """Make the folder, and return whether it is the same one on every node."""
        return self._directory is not None and self._prepare(self._directory)

    def choose(self, gather: Gather | None) -> Choice | None:
        """Node 0 calls `gather` if there is more than one place to look."""
        plan, directory = self._plan, self._directory
        chosen, why = (
            None,
            "the script has declared no checkpoint" if plan.checkpoint_dir else "checkpoint_dir is not set",
        )
        self.starts_over = True
        if plan.resume == "never":
            why = 'resume is "never"'
        elif plan.checkpoint_dir and plan.checkpoint and is_url(plan.checkpoint):
            chosen = Choice(plan.checkpoint, names.read(plan.checkpoint.rstrip("/").split("/", 3)[-1]).step)
        elif directory:
            chosen, why = self._choose_from(directory, gather), f"there is no whole checkpoint in {directory.folder}"
            why += " or in checkpoint_store" if plan.checkpoint_store else ""
        if chosen and chosen.step is None and uses("checkpoint_step", plan.resume_args):
            raise CannotStart(advice.no_step(chosen.path))
        if chosen and self._script_gets_checkpoint:
            self._say(f"Resuming from {chosen.path}.")
        elif chosen:
            self._say(
                f"ZERNEL_RESUME_FROM is {chosen.path}. There are no resume_args, so the script must load it itself."
            )
        elif not self.starts_over:
            self._say("No checkpoint is chosen. The script starts over, unless it finds one itself.")
        elif plan.restart:
            self._say(f"WARNING: starting over from the beginning: {why}.")
        elif plan.checkpoint_dir:
            self._say(f"Starting from the beginning: {why}.")
        self.starts_over &= not chosen
        return chosen

    @property
    def _script_gets_checkpoint(self) -> bool:
        plan = self._plan
        texts = [*plan.args, *(plan.command or ()), *plan.env.values(), *plan.files.values()]
        return bool(plan.resume_args) or uses("checkpoint", texts)

    def _prepare(self, directory: CheckpointDir) -> bool:
        probe = directory.folder / f".zernel-{self._plan.job}-{self._plan.generation}"
        leads = self._node == 0 and self._plan.nodes > 1
        try:
            self._coordinator.do(lambda: _make(directory.folder, probe if leads else None))
            self._coordinator.agree("probe", None)
            seen = self._coordinator.agree("shared", self._node == 0 or self._coordinator.do(lambda: _appears(probe)))
        finally:
            if leads:  # the disk may hang, and a probe that stays does no harm
                wait([threads.submit(probe.unlink)], 1)
        if not all(seen):
            size = self._plan.procs_per_node
            directory.ranks, directory.is_partial = range(self._node * size, (self._node + 1) * size), True
        if self._plan.checkpoint_store:
            return all(seen)
        if self._plan.is_in_container and not self._plan.kept_folder and _ends_with_pod(directory.folder):
            self._say(
                f"WARNING: {advice.NOT_SHARED}: it ends with the pod, so a restart starts over. {advice.USE_A_STORE}"
            )
        elif not all(seen):
            where = f"node {seen.index(False)} does not see node 0's {directory.folder}"
            self._say(f"WARNING: {advice.NOT_SHARED}: {where}. {advice.COPIED} {advice.USE_A_STORE}")
        return all(seen)

    def _choose_from(self, directory: CheckpointDir, gather: Gather | None) -> Choice | None:
        do, agree = self._coordinator.do, self._coordinator.agree
        found = do(lambda: self._find(directory, gather)) if self._node == 0 else None
        fields, self.starts_over = agree("choice", [found, self.starts_over])[0]
        choice = fields and Choice(*fields)
        # With a path for each rank, the first is not on every disk.
        path = choice and Path(choice.path_for(self._node * self._plan.procs_per_node))
        if not path or all(agree("held", do(lambda: _appears(path)))):
            return choice
        self._report_mismatch(choice.path, declared=bool(do(directory.declared.all)))
        return None

    def _find(self, directory: CheckpointDir, gather: Gather | None) -> Choice | None:
        try:
            if not gather:
                found = find_whole(directory, self._plan, 1, self._say)
                return self._choice(directory, found[0]) if found else None
            gathered = gather()
        except Ambiguous as error:
            if error.has_trained and self._script_gets_checkpoint:
                raise CannotStart(f'checkpoint_dir: {error} To start over instead, set resume="never".') from None
            self._say(f"WARNING: {error}")
            self.starts_over = self._script_gets_checkpoint
            return None
        if gathered.mismatch:
            self._report_mismatch(gathered.mismatch, declared=gathered.has_declared)
        return gathered.choice

    def _choice(self, directory: CheckpointDir, checkpoint: Checkpoint) -> Choice:
        start = directory.starts.start_at(checkpoint.written)
        origin = start and start.origin_of(checkpoint.written)
        return Choice(
            path=str(checkpoint.path),
            step=series.step_of(checkpoint, directory.folder),
            rank_paths={str(rank): path for rank, path in (checkpoint.rank_paths or {}).items()} or None,
            saved_at=origin.moment() if origin and origin.job == self._plan.job else None,
        )

    def _report_mismatch(self, path: str, *, declared: bool) -> None:
        """A script that is not told where to resume from may look for itself, and each node would find another."""
        problem = f"the nodes do not all have the same {path}"
        if not (declared or self._script_gets_checkpoint):
            raise CannotStart(
                f"checkpoint_dir: {problem}, so ranks could resume from different steps. Put it on a shared disk, or "
                'copy the checkpoint to every node. If the script does not look there by itself, set resume="never".'
            )
        self._say(f"WARNING: no rank resumes, since {problem}.")


def _make(folder: Path, probe: Path | None) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if probe:
            probe.touch()
    except (PermissionError, FileExistsError, NotADirectoryError) as error:
        raise CannotStart(f"checkpoint_dir: cannot write to {folder}: {error.strerror}.") from None


def _appears(path: Path) -> bool:
    limit = time.monotonic() + VISIBILITY_TIMEOUT
    while True:
        with contextlib.suppress(OSError):
            if path.name in os.listdir(path.parent):  # unlike a look-up, a listing is not answered from NFS's cache
                return True
        if time.monotonic() >= limit:
            return False
        time.sleep(0.1)


def _ends_with_pod(folder: Path) -> bool:
    """Whether it is in the container's own file system, or in an emptyDir."""
    with contextlib.suppress(OSError):
        real = folder.resolve()
        mounts = [line.split()[3:5] for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()]
        above = [(Path(point.replace(r"\040", " ")), root) for root, point in mounts]
        point, root = max((each for each in above if each[0] in (real, *real.parents)), key=lambda each: each[0])
        return point == Path("/") or "kubernetes.io~empty-dir" in root
    return False
