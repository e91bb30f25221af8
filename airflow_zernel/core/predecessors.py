"""Watches the earlier generations that keep a job from starting, because they may still run on a disk of their own."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.facts import Lines, Node, Snapshot
from airflow_zernel.core.losses import explain_block
from airflow_zernel.core.record import Diagnosis, Predecessor, Record, Stop

POLL_SECONDS = 5.0
REPLACED = Stop(diagnosis=Diagnosis(cause="node_lost", message="The job was given up on this machine."), at=0)


async def watch(backend: Backend, record: Record) -> AsyncGenerator[Snapshot | Lines, None]:
    """Stands in for `Backend.watch` while the record `is_blocked`. There is room once all predecessors have ended."""
    nodes = tuple(Node(index, "queued") for index in range(record.spec.nodes))
    yield Snapshot(nodes, explain_block(record))
    for predecessor in record.predecessors:
        while predecessor.may_run and not await _stop(backend, _record_of(predecessor, record)):
            await asyncio.sleep(POLL_SECONDS)
    yield Snapshot(nodes, has_room=True)
    await asyncio.Event().wait()


async def _stop(backend: Backend, record: Record) -> bool:
    """Return whether the generation has ended, or the target has given its machines up."""
    with contextlib.suppress(Refused, Unreachable):
        await backend.stop(record)
        return all(node.presence in ("ended", "vanished") for node in (await backend.snapshot(record)).nodes)
    return False


def _record_of(predecessor: Predecessor, record: Record) -> Record:
    return record.replace(
        generation=predecessor.generation,
        created_at=predecessor.created_at,
        target=predecessor.target,
        spec=record.spec.replace(nodes=predecessor.nodes),
        hosts=predecessor.hosts,
        started=True,
        stop=REPLACED,
    )
