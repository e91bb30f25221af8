"""What a worker does when a deferral went wrong on Airflow's side. None of it is the job's fault.

A trigger that cannot follow its job hands it to a worker, which takes a second look.

    The worker sees the job             It defers again. If that keeps failing, it follows the job itself, unless
                                        the triggerer is set up wrongly: that ends the try with one error.
    The worker cannot see it either     It is an outage. The task defers again, and holds no worker while it waits.
"""

from __future__ import annotations

import contextlib
import time
from typing import Literal

from pydantic import Field

from airflow_zernel.core.errors import Overdue, Refused, Unreachable, ZernelError
from airflow_zernel.core.log import Log
from airflow_zernel.core.model import Model
from airflow_zernel.core.output.transcribing import TaskStore, replay
from airflow_zernel.core.record import Record
from airflow_zernel.core.transcript import Transcript

KEY = "_zernel_setbacks"
FORGET_AFTER = 1800.0  # seconds with no setback
MAX_CRASHES, MAX_DISAGREEMENTS = 3, 2
LONGEST_OUTAGE = 24 * 3600.0
FIX_THE_TRIGGERER = (
    "A triggerer needs the same files, connections and network access as the worker. Give it those, put the "
    "credentials in the connection itself, or set deferrable=False."
)

# `unanswered` may be an outage. `denied` is a clear no, or a place that has no record of the job.
FailureKind = Literal["crashed", "unanswered", "denied"]


class TriggerFailure(Model):
    """The event of a trigger that could not follow its job. The first release's has only `error`."""

    error: str
    kind: FailureKind = "crashed"
    overdue_at: float | None = None
    transcript: Transcript | None = None  # for a worker that cannot read the record either


class WrongTriggerer(Refused):
    """The triggerer does not see a job that the worker sees, so waiting would not help."""


def is_outage(error: ZernelError, failure: TriggerFailure | None) -> bool:
    """Whether a resumed worker's error is one to wait out. A permission that a job had for long may come back."""
    if isinstance(error, WrongTriggerer):
        return False
    return isinstance(error, Unreachable) or (failure is not None and failure.kind == "unanswered")


class _History(Model):
    """One try's recent setbacks."""

    at: float = 0
    failures: list[str] = Field(default_factory=list)  # their kinds, since the last outage
    outage_since: float | None = None
    overdue_at: float | None = None
    transcript: Transcript | None = None


class Setbacks:
    """Judges one try's setbacks. Their history is in an XCom, since the record may be out of reach."""

    def __init__(self, store: TaskStore, log: Log) -> None:
        self._store, self._log = store, log

    async def may_defer_again(self, failure: TriggerFailure, record: Record) -> bool:
        """For a worker that sees the job. Raises `WrongTriggerer` if the triggerer is set up wrongly."""
        failures = [*(await self._load()).failures, failure.kind]
        is_crash = failure.kind == "crashed"
        if failures.count(failure.kind) < (MAX_CRASHES if is_crash else MAX_DISAGREEMENTS):
            self._log.warning(f"The job is not affected, and the task defers again. {failure.error}")
            await self._save(_History(failures=failures))
            return True
        # Only a watcher moves these on, so some triggerer has reached the job.
        was_followed = bool(record.cursor or record.restarts) or record.phase == "running"
        if failure.kind == "denied" or not (is_crash or was_followed):
            raise WrongTriggerer(f"{failure.error}\nThis worker can reach the job. {FIX_THE_TRIGGERER}")
        self._log.warning(f"The trigger keeps failing, so this worker follows the job from now on. {failure.error}")
        return False

    async def wait_out(
        self, slot: str, error: ZernelError, failure: TriggerFailure | None, overdue_at: float | None
    ) -> None:
        """For a worker that cannot see the job. Return if the task should defer again, and raise at the wait's limit.

        `overdue_at` is the latest that the task's time limits allow, for when no trigger has read the record.
        """
        history, now = await self._load(), time.time()
        history = _History(
            outage_since=history.outage_since or now,
            overdue_at=(failure and failure.overdue_at) or history.overdue_at or overdue_at,
            transcript=(failure and failure.transcript) or history.transcript,
        )
        is_overdue = history.overdue_at is not None and now >= history.overdue_at
        if not is_overdue and now - (history.outage_since or now) < LONGEST_OUTAGE:
            self._log.info(f"Waiting: {error} The job is left as it is, and the task defers again.")
            return await self._save(history)
        if history.transcript:
            await replay(history.transcript, self._store, self._log, None)
        limit = "its time limit has passed" if is_overdue else f"it has been so for {LONGEST_OUTAGE / 3600:g} hours"
        raise (Overdue if is_overdue else Unreachable)(f"Job {slot} is out of reach, and {limit}. {error}")

    async def _load(self) -> _History:
        with contextlib.suppress(Exception):  # Airflow's side can fail in any way.
            history = _History.model_validate(await self._store.get(KEY) or {})
            if time.time() - history.at < FORGET_AFTER:
                return history
        return _History()

    async def _save(self, history: _History) -> None:
        with contextlib.suppress(Exception):
            await self._store.set(KEY, history.replace(at=time.time()).model_dump(mode="json"))
