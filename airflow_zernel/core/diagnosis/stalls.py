"""Compares the stacks of a stalled job's ranks, to find the one that the others are waiting for."""

from __future__ import annotations

import re
from collections import defaultdict

from airflow_zernel.core.facts import Snapshot
from airflow_zernel.core.record import Diagnosis

COLLECTIVE = re.compile(r"torch/(distributed|autograd|nn/parallel)/|deepspeed/comm/")
MAX_GROUPS, MAX_NAMES = 6, 16


def explain(snapshot: Snapshot, message: str) -> Diagnosis:
    groups: dict[str, list[str]] = defaultdict(list)
    hosts: dict[str, str | None] = {}
    for node in snapshot.nodes:
        for name, stack in (node.status or {}).get("stacks", {}).items():
            groups[stack].append(name)
            hosts[name] = node.host
    if not groups:
        return Diagnosis(cause="stalled", message=f"{message} No rank gave a Python stack.")

    odd, finding = _odd_one_out(groups)
    finished = [str(rank) for status in snapshot.statuses for rank in status.get("finished", ())]
    lines = [f"{message} {finding}", *([f"{_names(finished)} had already exited."] if finished else [])]
    shown = sorted(groups, key=lambda stack: (stack != odd, len(groups[stack])))[:MAX_GROUPS]
    lines += [f"{_names(groups[stack])}, innermost call first:\n{stack}" for stack in shown if stack]
    culprit = "" if odd is None else groups[odd][0]
    rank = int(culprit) if culprit.isdigit() else None
    return Diagnosis(cause="stalled", rank=rank, host=hosts.get(culprit), message="\n".join(lines))


def _odd_one_out(groups: dict[str, list[str]]) -> tuple[str | None, str]:
    if "" in groups:
        return "", f"{_names(groups[''])} did not answer. The process is frozen, or stuck in a driver or on a disk."
    if len(groups) == 1:
        return None, "Every rank is at the same place."
    outside = [stack for stack in groups if not COLLECTIVE.search("\n".join(stack.splitlines()[:2]))]
    rarest, *others = sorted(outside or groups, key=lambda stack: len(groups[stack]))
    if others and len(groups[others[0]]) == len(groups[rarest]):
        return None, "The ranks are at different places."
    return rarest, f"{_names(groups[rarest])} stopped at another place than the others."


def _names(names: list[str]) -> str:
    names = sorted(names, key=lambda name: name.zfill(9))
    listed = ", ".join(names[:MAX_NAMES]) + (f" and {len(names) - MAX_NAMES} more" if names[MAX_NAMES:] else "")
    if not names[0].isdigit():
        return listed.capitalize()
    return f"Ranks {listed}" if names[1:] else f"Rank {listed}"
