"""How each launcher is told to start a node's ranks. To add one, add a row to `LAUNCHERS`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.plan import Plan


@dataclass(frozen=True)
class Meeting:
    """Where this node's ranks meet the others."""

    node: int
    address: str
    port: int


@dataclass(frozen=True)
class Launcher:
    module: str | None  # run with `python -m`; None starts one plain process a node
    flags: Callable[[Plan, Meeting], list[str]]
    reserved: tuple[str, ...] = ()  # prefixes of the flags that would fight ours

    def objection(self, arguments: list[str]) -> str | None:
        """Say what is wrong with a user's `launcher_args`, if anything."""
        if arguments and self.module is None:
            return "the direct launcher takes none. Use args for the command's own arguments."
        for argument in arguments:
            if argument.replace("_", "-").startswith(self.reserved):
                return f"leave out {argument}. It follows from nodes, procs_per_node, max_restarts and the target."
        return None


def _torchrun_flags(plan: Plan, meeting: Meeting) -> list[str]:
    address = f"[{meeting.address}]" if ":" in meeting.address else meeting.address
    return [
        f"--nnodes={plan.nodes}",
        f"--nproc_per_node={plan.procs_per_node}",
        f"--node_rank={meeting.node}",
        f"--master_addr={address}",
        f"--master_port={meeting.port}",
    ]


LAUNCHERS = {
    "torchrun": Launcher(
        "torch.distributed.run",
        _torchrun_flags,
        ("--nnodes", "--nproc", "--node-rank", "--master-", "--rdzv-backend", "--rdzv-endpoint", "--standalone",
         "--max-restarts", "--module", "--no-python", "--run-path"),
    ),
    "direct": Launcher(None, lambda plan, meeting: []),
}  # fmt: skip
