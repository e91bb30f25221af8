"""What the core needs of a place where jobs run."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any, Protocol

from airflow_zernel.core.facts import Lines, Snapshot
from airflow_zernel.core.record import Record
from airflow_zernel.core.shipping.bundle import Bundle

Say = Callable[[str], None]


class Backend(Protocol):
    """Making one does no I/O. Any method may raise `Unreachable` or `Refused`, and all are safe to repeat.

    Backends of one event loop share their connections and watches, and never block it.
    """

    @property
    def target(self) -> dict[str, Any]:
        """The target with its defaults and files resolved, as JSON without secrets, for the record and the trigger."""

    @property
    def code_limit(self) -> int:
        """The largest packed bundle, in bytes."""

    @property
    def lost_after(self) -> float: ...

    def plan(self, record: Record) -> str:
        """Show what would be submitted, for people. It is pure, and raises `BadSpec` for what cannot run here."""

    async def check(self, record: Record, say: Say) -> None:
        """Raise `BadSpec` or `Refused` if the job could not run, and `say` what only deserves a warning."""

    async def read(self, slot: str, nodes: int | None = None) -> Record | None:
        """With `nodes`, raise `Unreachable` unless the answer rules out an unseen job of that many nodes."""

    async def write(self, record: Record) -> Record:
        """Store it and return it with its new revision. `Conflict`: the stored revision is not `record.revision`."""

    async def records(self, deployment: str) -> list[Record]: ...

    async def stage(self, record: Record, bundle: Bundle | None, say: Say) -> None:
        """Put the agent and the code where every later generation will find them."""

    async def place(self, record: Record) -> list[str] | None:
        """Choose and reserve the generation's hosts, or return None if it has to wait for room."""

    async def start(self, record: Record, secrets: Mapping[str, str], token: str) -> None:
        """Start whatever of the generation is not started yet, unless it was stopped.

        `secrets` are the values for the environment, less the `k8s:` ones, and `token` guards the agents' link.
        If part of the generation is there already, the rest gets the token that that part has.
        """

    def watch(self, record: Record) -> AsyncGenerator[Snapshot | Lines, None]:
        """Yield the generation's state at once and whenever it changes, and its output from `record.cursor` on.

        It never ends, and rides out outages, which it reports as `Snapshot.waiting`. It may repeat numbered
        lines. It reads no further ahead than its consumer. For a record with no `hosts`, it reports `has_room`.
        """

    async def stop(self, record: Record) -> None:
        """Leave word on the target that the generation must end, with `stop_grace` before force. Do not wait."""

    async def remove(self, record: Record, *, keep_code: bool = False) -> None:
        """Delete what this and earlier generations left, but not the record. They have all ended."""

    async def forget(self, record: Record) -> None:
        """Delete the record, unless it has changed since it was read."""

    async def close(self) -> None:
        """Let go of shared connections. The last user closes them."""
