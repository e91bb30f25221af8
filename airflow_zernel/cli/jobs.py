"""Find this Airflow's jobs, on the target that the flags name or on those that the DAGs do."""

from __future__ import annotations

import asyncio
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from airflow_zernel.cli.output import StderrLog, tell
from airflow_zernel.core.errors import BadSpec, UnreadableRecord, ZernelError

if TYPE_CHECKING:
    from airflow_zernel.core.backend import Backend
    from airflow_zernel.core.job import Job

STATUS_TIMEOUT = 30.0
# What says where a target's records are. Targets that differ only in other options share them.
ADDRESS = ("type", "conn_id", "namespace", "hosts", "state_dir")


def add_target_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    group = parser.add_argument_group("where to look", "By default, on the targets of all DAGs' training tasks.")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--kubernetes", metavar="CONN_ID", help="on the cluster of this connection")
    where.add_argument("--ssh", metavar="CONN_ID", help="on the hosts of this connection")
    where.add_argument("--local", action="store_true", help="on this machine")
    group.add_argument("--namespace", help="with --kubernetes")
    for flag in ("--hosts", "--hostfile", "--known-hosts", "--jump-conn-id"):
        group.add_argument(flag, help="with --ssh, as in targets.ssh")
    for flag in ("--python", "--state-dir"):
        group.add_argument(flag, help="with --ssh or --local")


def with_jobs(arguments: Namespace, work: Callable[[list[Job]], Awaitable[None]]) -> int:
    """Run `work` on all the jobs that can be found. Return 1 if a target could not be read, else 0."""
    from airflow_zernel.runtime import identity

    backends, whole = _backends(arguments)
    deployment = identity.known_deployment_id()

    async def main() -> bool:
        try:
            found = await asyncio.gather(*(_jobs_on(backend, deployment) for backend in backends if deployment))
            unique = {(job.record.slot, job.record.created_at): job for jobs in found for job in jobs or ()}
            await work(sorted(unique.values(), key=lambda job: job.record.created_at))
            return None not in found
        finally:
            await asyncio.gather(*(backend.close() for backend in backends))

    return 0 if asyncio.run(main()) and whole else 1


def named(jobs: list[Job], name: str) -> Job:
    """By the name that the task returns, or by that of its current generation."""
    for job in reversed(jobs):
        if name in (job.record.slot, job.record.name):
            return job
    raise BadSpec(f"There is no job {name!r}. `airflow-zernel list` shows those that there are.")


async def state_of(job: Job) -> str:
    """Return the state as the nodes tell it: the record of a job that nobody follows falls behind."""
    from airflow_zernel.core.status import read_status

    try:
        return (await asyncio.wait_for(read_status(job.backend, job.record), STATUS_TIMEOUT)).state
    except (ZernelError, asyncio.TimeoutError):
        return "unreachable"


def row(job: Job, state: str, task_state: str | None) -> dict[str, Any]:
    record = job.record
    diagnosis = record.verdict and record.verdict.diagnosis
    return {
        "job": record.slot,
        "state": state,
        **record.task.model_dump(exclude={"deployment"}),
        "task_state": task_state,
        "nodes": record.spec.nodes,
        "gpus": record.spec.gpus,
        "submitted": datetime.fromtimestamp(record.created_at, timezone.utc).isoformat(timespec="seconds"),
        "target": {name: record.target[name] for name in ADDRESS if name in record.target},
        "diagnosis": diagnosis.model_dump() if diagnosis else {},
    }


async def _jobs_on(backend: Backend, deployment: str) -> list[Job] | None:
    from airflow_zernel.core.job import Job

    try:
        records = await backend.records.list(deployment)
    except ZernelError as error:
        tell(f"Cannot read {_address(backend.target)}: {error}")
        return None
    for unreadable in (each for each in records if isinstance(each, UnreadableRecord)):
        advice = " Clearing its task stops what is left of the job, and trains again." * unreadable.is_damaged
        tell(f"WARNING: {unreadable}{advice}")
    return [Job(backend, each, StderrLog()) for each in records if not isinstance(each, UnreadableRecord)]


def _backends(arguments: Namespace) -> tuple[list[Backend], bool]:
    from airflow_zernel.cli import dags
    from airflow_zernel.operators.base import dag_folder
    from airflow_zernel.runtime.connections.targets import backend_for

    if target := _named_target(arguments):
        return [backend_for(target)], True
    backends, whole = {}, True
    for task in (task for dag in dags.dags() for task in dags.job_tasks(dag).values()):
        try:
            backend = backend_for(dags.target_of(task), dag_folder(task))
            backends[_address(backend.target)] = backend
        except Exception as error:  # a template can raise anything
            tell(f"Not looking at the target of {task.dag_id}.{task.task_id}. Name it with flags. {error}")
            whole = False
    return list(backends.values()), whole


def _named_target(arguments: Namespace) -> dict[str, Any] | None:
    names = ("namespace", "hosts", "hostfile", "known_hosts", "jump_conn_id", "python", "state_dir")
    options = {name: value for name in names if (value := getattr(arguments, name))}
    for kind in ("kubernetes", "ssh"):
        if conn_id := getattr(arguments, kind):
            return {"type": kind, "conn_id": conn_id, **options}
    if options and not arguments.local:
        raise BadSpec(f"--{next(iter(options)).replace('_', '-')} needs one of --kubernetes, --ssh and --local.")
    return {"type": "local", **options} if arguments.local else None


def _address(target: dict[str, Any]) -> str:
    return json.dumps({name: target[name] for name in ADDRESS if name in target})
