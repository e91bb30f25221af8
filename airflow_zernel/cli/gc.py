"""Show the jobs and files that finished tasks have left behind. With --yes, stop and remove them."""

from __future__ import annotations

import asyncio
import time
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from airflow_zernel.cli import cancel, jobs
from airflow_zernel.cli.output import claim_stdout, show, tell
from airflow_zernel.core.errors import Superseded, ZernelError

if TYPE_CHECKING:
    from airflow_zernel.core.job import Job


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--yes", action="store_true", help="stop and remove them. Without it, they are only shown")
    jobs.add_target_arguments(parser)


def run(arguments: Namespace) -> int:
    out = claim_stdout()
    rows: list[dict[str, Any]] = []

    async def collect(listing: jobs.Listing) -> None:
        rows.extend(filter(None, await asyncio.gather(*(_collect(job, act=arguments.yes) for job in listing.jobs))))
        show(rows, out, as_json=arguments.json, if_none="There is nothing to collect.")
        if rows and not arguments.yes:
            tell("Nothing was changed. Add --yes to do this.")

    return jobs.with_jobs(arguments, collect) or int(arguments.yes and not all(row["done"] for row in rows))


async def _collect(job: Job, *, act: bool) -> dict[str, Any] | None:
    from airflow_zernel.bridge.database import task_state
    from airflow_zernel.bridge.identity import OVER

    # The record was read before the state. If a new try has claimed the job since, our writes are refused.
    if (of_task := task_state(job.record.task)) not in OVER:
        return None
    state = await jobs.state_of(job)
    if not (action := _action(job, state)):
        return None
    row = {**jobs.row(job, state, of_task), "action": action, "done": act}
    try:
        if act and action == "forget":
            await job.remove()
            await job.backend.records.delete(job.record)
        elif act:
            await cancel.end(job, "Its task was over, and `airflow-zernel gc` stopped it.")
    except Superseded:
        return None
    except Exception as error:  # one job's damaged files must not keep the others from being collected
        tell(str(error) if isinstance(error, ZernelError) else f"Job {job.record.slot} was not collected: {error!r}")
        row["done"] = False
    return row


def _action(job: Job, state: str) -> str | None:
    from airflow_zernel.core.status import END_STATES

    record = job.record
    if record.is_expired(time.time()):
        return "forget"
    if record.verdict:
        return "clean up" if job.needs_cleaning else None
    if state in END_STATES:
        return "clean up"
    # A task that only submits its job is meant to end first.
    return None if not record.spec.wait_for_completion and record.started and not record.stop else "stop"
