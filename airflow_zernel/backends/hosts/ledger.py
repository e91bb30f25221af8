"""Records, copied to every host of the pool that answers, so that they outlive any one of them.

The copy with the highest revision is the record. A generation starts only once all of its own hosts and a majority
of the pool hold it, so a reader who hears from a majority, or misses fewer hosts than a job has, cannot overlook it.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Sequence

from airflow_zernel.agent.serve.records import Copy, revision
from airflow_zernel.backends.hosts.pool import Answers, Pool
from airflow_zernel.core.errors import Conflict, Refused, Unreachable
from airflow_zernel.core.record import RETENTION, Record


class Ledger:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def read(self, slot: str, nodes: int | None = None) -> Record | None:
        answers = await self._copies("records.read", slot)
        record = _record(_newest(answers))
        is_sure = self._pool.is_majority(answers.given) or len(answers.missing) < (nodes or 1)
        if not is_sure and (nodes or record is None):
            raise answers.error("Too few hosts answer to tell whether this task has a job.")
        return record

    async def list(self, deployment: str) -> Sequence[Record]:
        answers = await self._pool.ask_all(self._pool.names, "records.all", deployment=deployment)
        if not answers.given:
            raise answers.error()
        copies = sorted((copy for held in answers.given.values() for copy in held), key=revision)
        newest = {copy["slot"]: copy for copy in copies}
        return [record for slot in sorted(newest) if (record := _record(newest[slot]))]

    async def write(self, record: Record) -> Record:
        return record.replace(revision=_label(await self._replace(record, record.model_dump_json())))

    async def delete(self, record: Record) -> None:
        try:
            await self._replace(record, None)
        except Conflict:
            return

    async def spread(self, record: Record) -> None:
        """Bring the hosts that missed a write up to date, before a generation starts."""
        answers = await self._copies("records.read", record.slot, record.hosts)
        if newest := _newest(answers):
            behind = [name for name, copy in answers.given.items() if revision(copy) < revision(newest)]
            answers.missing |= (await self._pool.ask_all(behind, "records.store", copy=newest, decide=False)).missing
        holders = answers.given.keys() - answers.missing.keys()
        if not (holders.issuperset(record.hosts or ()) and self._pool.is_majority(holders)):
            raise answers.error("A job starts only when its own hosts, and more than half of the pool, answer.")

    async def _replace(self, record: Record, text: str | None) -> Copy:
        answers = await self._copies("records.peek", record.slot, record.hosts)
        stored = _newest(answers)
        if (_label(stored) if stored and stored["record"] else None) != record.revision:
            self._check_not_merely_stale(record, stored, answers)
            raise Conflict(f"The record of {record.slot} has changed.")
        copy = _copy(record, text, count=revision(stored)[0] + 1)
        others = await self._decide(copy, list(answers.given))
        held = await self._pool.ask_all(others, "records.store", copy=copy, decide=False)
        if any(count == copy["count"] and writer != copy["writer"] for count, writer in held.given.values()):
            raise Conflict(f"The record of {record.slot} was written through another host at the same moment.")
        return copy

    async def _decide(self, copy: Copy, names: Sequence[str]) -> Sequence[str]:
        """Let the first host that can take the copy settle a race. Returns the hosts after it."""
        failed: Answers[None] = Answers()
        for position, name in enumerate(names):
            attempt = await self._pool.ask_all([name], "records.store", copy=copy, decide=True)
            failed.missing |= attempt.missing
            if attempt.given:
                if tuple(attempt.given[name]) != revision(copy):
                    raise Conflict(f"The record of {copy['slot']} has changed.")
                return names[position + 1 :]
        raise Unreachable(str(failed.error("No host can store the job's record.")))

    async def _copies(self, op: str, slot: str, own: Sequence[str] | None = None) -> Answers[Copy | None]:
        answers = await self._pool.ask_all([*self._pool.names, *(own or ())], op, slot=slot)
        if not answers.given:
            raise answers.error()
        return answers

    @staticmethod
    def _check_not_merely_stale(record: Record, stored: Copy | None, answers: Answers[Copy | None]) -> None:
        """If only silent hosts hold what the writer has read, reading again would take it back in time."""
        if answers.missing and record.revision and revision(stored)[0] < int(record.revision.partition("-")[0]):
            raise answers.error("The hosts that hold the job's newest record do not answer.")


def _newest(answers: Answers[Copy | None]) -> Copy | None:
    return max(answers.given.values(), key=revision)


def _label(copy: Copy) -> str:
    return f"{copy['count']}-{copy['writer']}"


def _copy(record: Record, text: str | None, count: int) -> Copy:
    return Copy(
        slot=record.slot,
        deployment=record.task.deployment,
        count=count,
        writer=secrets.token_hex(6),
        startable=record.generation if text and not (record.stop or record.verdict) else None,
        code=record.code if text and not record.verdict else None,
        expires=(record.verdict.at if text and record.verdict else time.time()) + RETENTION,
        record=text,
    )


def _record(copy: Copy | None) -> Record | None:
    if copy is None or copy["record"] is None:
        return None
    try:
        return Record.model_validate_json(copy["record"]).replace(revision=_label(copy))
    except ValueError as error:
        advice = "If a later airflow-zernel wrote it, upgrade this one."
        raise Refused(f"The record of {copy['slot']} cannot be read. {advice}\n{error}") from None
