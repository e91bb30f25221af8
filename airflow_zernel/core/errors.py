"""The ways in which a request to a target goes wrong. Each message is written for the task's log."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


class ZernelError(Exception):
    """The base of the errors that we expect, and can explain in a message."""


class BadSpec(ZernelError):
    """An argument is wrong, and no retry will help. The message names the argument and the fix."""


class NotDefined(BadSpec):
    """Airflow says that a connection or a Variable does not exist. It says the same while a secrets backend is down."""

    def __init__(self, message: str, what: str) -> None:
        super().__init__(message)
        self.what = what


class Refused(ZernelError):
    """The target, or this machine, said no: bad credentials, a missing permission, a host that falls short."""


class UnreadableRecord(Refused):
    """A stored record that this release cannot read: it is damaged, or a newer release wrote it.

    A write with `revision` replaces it. Only a damaged one may be replaced.
    """

    def __init__(self, message: str, slot: str, revision: str, *, is_damaged: bool) -> None:
        super().__init__(message)
        self.slot, self.revision, self.is_damaged = slot, revision, is_damaged


class Unreachable(ZernelError):
    """The target, or a part of Airflow, did not answer. This says nothing about the job, so callers ask again."""


class NotStarted(Unreachable):
    """A start that failed before any node was asked to start, so the job can safely go to other hosts."""

    def __init__(self, message: str, hosts: list[str]) -> None:
        super().__init__(message)
        self.hosts = hosts  # those that did not answer


class Overdue(Unreachable):
    """A job's time limit has passed while its target did not answer."""


class Conflict(ZernelError):
    """Someone else wrote the record first."""


class Superseded(ZernelError):
    """The job belongs to another attempt now."""


class RecordLost(ZernelError):
    """The job's record was deleted or damaged while the job was followed."""


class Interrupted(Exception):
    """The worker was told to stop. That alone does not say what should become of the job."""


@contextlib.contextmanager
def known_to_exist() -> Iterator[None]:
    """For a job that was submitted, and so has had its connections and Variables. A missing one is an outage."""
    try:
        yield
    except NotDefined as error:
        raise Unreachable(f"Airflow does not find {error.what}. A secrets backend may be down.") from None
