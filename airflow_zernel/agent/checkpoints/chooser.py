"""Choose the one checkpoint from which every rank of every node continues, or say why there is none."""

from __future__ import annotations

import contextlib
import os
import time
from concurrent.futures import wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from airflow_zernel.agent import threads
from airflow_zernel.agent.checkpoints.declarations import is_url
from airflow_zernel.agent.checkpoints.directory import fingerprint
from airflow_zernel.agent.stop_signal import CannotStart

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.checkpoints.directory import CheckpointDir
    from airflow_zernel.agent.plan import Plan

T = TypeVar("T")
CANDIDATES = 3  # on separate disks, the nodes may differ in how far they got with the newest
VISIBILITY_TIMEOUT = 3.0  # a network file system may take a moment to show a new file


class Coordinator(Protocol):
    """What the chooser needs from the supervisor."""

    def agree(self, name: str, value: Any) -> list[Any]:
        """Offer a value to the other nodes, and wait for all of theirs."""

    def do(self, work: Callable[[], T]) -> T:
        """Wait for work that a slow disk may delay."""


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

    def prepare(self) -> bool:
        """Make the folder, and return whether it is the same one on every node."""
        return self._directory is not None and self._prepare(self._directory)

    def choose(self, *, shared: bool) -> str | None:
        plan, directory = self._plan, self._directory
        if plan.resume == "never":
            chosen, why = None, 'resume is "never"'
        elif plan.checkpoint_dir and plan.checkpoint and is_url(plan.checkpoint):
            chosen, why = plan.checkpoint, ""
        elif directory:
            chosen, why = self._choose_from(directory, shared), f"there is no whole checkpoint in {directory.folder}"
        else:
            chosen, why = (
                None,
                "the script has declared no checkpoint" if plan.checkpoint_dir else "checkpoint_dir is not set",
            )
        if chosen and self._script_gets_checkpoint:
            self._say(f"Resuming from {chosen}.")
        elif chosen:
            self._say(f"ZERNEL_RESUME_FROM is {chosen}. There are no resume_args, so the script must load it itself.")
        elif plan.restart:
            self._say(f"WARNING: starting over from the beginning: {why}.")
        elif plan.checkpoint_dir:
            self._say(f"Starting from the beginning: {why}.")
        return chosen

    @property
    def _script_gets_checkpoint(self) -> bool:
        plan = self._plan
        texts = [*plan.args, *(plan.command or ()), *plan.env.values(), *plan.files.values()]
        return bool(plan.resume_args) or any("{checkpoint}" in text for text in texts)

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
            self._say(
                f"WARNING: checkpoint_dir is not on a shared disk: node {seen.index(False)} does not see node 0's "
                f"{directory.folder}. A restart can resume only if every node saves the same checkpoint."
            )
        return all(seen)

    def _choose_from(self, directory: CheckpointDir, shared: bool) -> str | None:
        if shared:
            paths = self._coordinator.do(lambda: self._find_whole(directory, 1)) if self._node == 0 else []
            paths = self._coordinator.agree("candidates", paths)[0]
            own = self._coordinator.do(lambda: {path: "" for path in paths if _appears(Path(path))})
        else:
            paths = self._coordinator.do(lambda: self._find_whole(directory, CANDIDATES))
            own = self._coordinator.do(lambda: {path: fingerprint(Path(path)) for path in paths})
        held = self._coordinator.agree("held", [own, bool(own and self._coordinator.do(directory.declarations))])
        offers: list[dict[str, str]] = [offer for offer, _ in held]
        for path, content in offers[0].items():
            if all(offer.get(path) == content for offer in offers):
                return path
        if any(offers):
            self._report_mismatch(
                next(path for offer in offers for path in offer), declared=any(each for _, each in held)
            )
        return None

    def _find_whole(self, directory: CheckpointDir, count: int) -> list[str]:
        since = directory.finished_at() if self._plan.resume == "auto" else 0
        whole: list[str] = []
        for checkpoint in directory.checkpoints(since):
            if not checkpoint.is_whole():
                if not directory.backups.has(checkpoint.path):
                    self._say(f"WARNING: skipping {checkpoint.path}, which is only half written.")
                    continue
                directory.backups.restore(checkpoint.path)
                self._say(f"WARNING: {checkpoint.path} was only half overwritten. Its backup has been restored.")
            whole.append(str(checkpoint.path))
            if len(whole) == count:
                break
        if since and not whole:
            self._say('Ignoring the checkpoints of an earlier run that succeeded. To use them, set resume="always".')
        return whole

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
