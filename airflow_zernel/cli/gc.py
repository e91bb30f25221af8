"""Show the jobs and files that finished tasks have left behind. With --yes, stop and remove them."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from airflow_zernel.cli import jobs
from airflow_zernel.cli.output import StderrLog, claim_stdout, show, tell

if TYPE_CHECKING:
    from airflow_zernel.operators.worker.listing import Listing


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--yes", action="store_true", help="stop and remove them. Without it, they are only shown")
    jobs.add_target_arguments(parser)


def run(arguments: Namespace) -> int:
    out = claim_stdout()
    from airflow_zernel.bridge.database import task_state
    from airflow_zernel.operators.worker.cleaning import Cleanup

    cleanup = Cleanup(task_state, "`airflow-zernel gc`", StderrLog())

    async def collect(listing: Listing) -> None:
        rows = await cleanup.run(listing, act=arguments.yes)
        show(rows, out, as_json=arguments.json, if_none="There is nothing to collect.")
        if rows and not arguments.yes:
            tell("Nothing was changed. Add --yes to do this.")

    return jobs.with_jobs(arguments, collect) or int(bool(cleanup.failed))
