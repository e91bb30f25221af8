"""Find out, on all hosts at once and before anything starts, whether a job could run."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from airflow_zernel.backends.hosts.placing import Survey
from airflow_zernel.backends.hosts.pool import Pool
from airflow_zernel.core.backend import Say
from airflow_zernel.core.errors import Refused, Unreachable


def judge(survey: Survey, needed: int, say: Say) -> list[str]:
    """Return the hosts that are fit. One that falls short only fails the job if the job cannot do without it."""
    reports, missing = survey.reports.given, survey.reports.missing
    fit = [name for name, report in reports.items() if not report.problems]
    silent = [error for error in missing.values() if isinstance(error, Unreachable)]
    shortfalls = _grouped((name, problem) for name, report in reports.items() for problem in report.problems)
    shortfalls += [str(error) for error in missing.values()]
    if len(fit) + len(silent) < needed:
        heading = f"The job needs {needed} host{'s' * (needed > 1)}, and {len(fit)} can run it."
        raise Refused("\n".join([heading, *shortfalls]))
    for shortfall in shortfalls:
        say(f"WARNING: not using {shortfall}")
    for warning in _grouped((name, warning) for name in fit for warning in reports[name].warnings):
        say(f"WARNING: {warning}")
    return fit


async def check_network(pool: Pool, hosts: list[str], interface: str | None) -> None:
    """Try the calls that a job makes first: every node to node 0, and each to the next in the ring."""
    listening = (await pool.ask_all(hosts, "preflight.await_calls", interface=interface)).complete()
    ring = zip(hosts, [*hosts[1:], hosts[0]], strict=True)
    calls = list(dict.fromkeys([*((name, hosts[0]) for name in hosts[1:]), *ring]))
    reached = await asyncio.gather(*(pool.ask(one, "preflight.call", **listening[other]) for one, other in calls))
    failures = [
        f"{one}: cannot reach {other} at {' or '.join(listening[other]['addresses']) or 'any address'}."
        for (one, other), success in zip(calls, reached, strict=True)
        if not success
    ]
    if failures:
        advice = "Training needs every TCP port open between the hosts. Check their firewalls, or set interface=."
        raise Refused("\n".join([*failures, advice]))


def _grouped(findings: Iterable[tuple[str, str]]) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for name, finding in findings:
        hosts.setdefault(finding, []).append(name)
    return [f"{', '.join(names)}: {finding}" for finding, names in hosts.items()]
