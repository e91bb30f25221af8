"""Keep the state folder from growing without bound."""

from __future__ import annotations

import contextlib
import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

    from airflow_zernel.agent.serve.bundles import Bundles
    from airflow_zernel.agent.serve.jobs import Jobs
    from airflow_zernel.agent.serve.records import Records

HOUR = 3600
# Of code that no record needs, and that is only kept to save an upload.
SPARE_CODE_BYTES = 2 * 2**30


def prune(state: Path, records: Records, jobs: Jobs, bundles: Bundles, retention: float) -> None:
    """It reads every record, so it does its work at most once an hour."""
    now, stamp = time.time(), state / "pruned"
    if now - _modified(stamp) < HOUR:
        return
    stamp.touch()
    copies = {copy["slot"]: copy for copy in records.all()}
    for slot in copies.keys() | {folder.name for folder in jobs.folder.iterdir()}:
        copy = copies.get(slot)
        if (copy is None or copy["expires"] < now) and _is_idle(jobs, slot, now - retention):
            jobs.remove(slot, sys.maxsize)
            if copy:
                records.delete(copies.pop(slot))
    _prune_code(bundles, {copy["code"] for copy in copies.values()}, now, retention)
    for path in state.glob("agents/*.pyz"):
        _delete_if_older(path, now - retention)
    for path in state.glob("*/.*.part"):
        _delete_if_older(path, now - 24 * HOUR)


def _is_idle(jobs: Jobs, slot: str, since: float) -> bool:
    """A job that prints nothing, or that nobody watches, can outlast its record's date."""
    return not any(node.is_alive() or _modified(node.folder) > since for node in jobs.nodes(slot))


def _prune_code(bundles: Bundles, needed: set[str | None], now: float, retention: float) -> None:
    spare = [path for path in bundles.folder.glob("*.tgz") if path.stem not in needed]
    total = 0
    for path in sorted(spare, key=_modified, reverse=True):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
        _delete_if_older(path, now - (HOUR if total > SPARE_CODE_BYTES else retention))


def _delete_if_older(path: Path, limit: float) -> None:
    if _modified(path) < limit:
        path.unlink(missing_ok=True)


def _modified(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0
