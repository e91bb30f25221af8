"""Find out, on all hosts at once and before anything starts, whether a job could run."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

from airflow_zernel.backends.hosts.placing import Survey
from airflow_zernel.backends.hosts.pool import Answers, Pool, at_once
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.log import Log

NETWORK_ADVICE = "Training needs every TCP port open between the hosts. Check their firewalls, or set interface=."


def judge(survey: Survey, needed: int, log: Log) -> list[str]:
    """Return the fit hosts, the free ones first. One that falls short only fails a job that cannot do without it."""
    reports, missing = survey.reports.given, survey.reports.missing
    fit = [name for name, report in reports.items() if not report.problems]
    silent = [error for error in missing.values() if isinstance(error, Unreachable)]
    shortfalls = _grouped((name, problem) for name, report in reports.items() for problem in report.problems)
    shortfalls += [str(error) for error in missing.values()]
    if len(fit) + len(silent) < needed:
        heading = f"The job needs {needed} host{'s' * (needed > 1)}, and {len(fit)} can run it."
        raise Refused("\n".join([heading, *shortfalls]))
    for shortfall in shortfalls:
        log.warning(f"not using {shortfall}")
    for warning in _grouped((name, warning) for name in fit for warning in reports[name].warnings):
        log.warning(f"{warning}")
    return sorted(fit, key=lambda name: name not in survey.free)


async def check_network(pool: Pool, fit: list[str], needed: int, interface: str | None, log: Log) -> None:
    """Try the calls that a job makes first, and those that a spare would make in a node's place."""
    nodes, spares = fit[:needed], fit[needed:]
    listening = await pool.ask_all(fit, "preflight.await_calls", interface=interface)
    ring = zip(nodes, [*nodes[1:], nodes[0]], strict=True)
    calls = [*((name, nodes[0]) for name in nodes[1:]), *ring]
    spare_calls = [call for name in spares for call in ((name, nodes[0]), (nodes[-1], name))]
    failures, spare_failures = await asyncio.gather(
        _failures(pool, listening, calls), _failures(pool, listening, spare_calls)
    )
    if refusals := list(filter(None, failures.complete().values())):
        raise Refused("\n".join([*refusals, NETWORK_ADVICE]))
    # A spare that has gone silent since is passed over when it is needed.
    for failure in filter(None, spare_failures.given.values()):
        log.warning(f"{failure} A job that uses this spare may not start. {NETWORK_ADVICE}")


async def _failures(pool: Pool, listening: Answers[Any], calls: list[tuple[str, str]]) -> Answers[str | None]:
    async def call(one: str, other: str) -> str | None:
        if other in listening.missing:
            raise listening.missing[other]
        if await pool.ask(one, "preflight.call", **listening.given[other]):
            return None
        return f"{one}: cannot reach {other} at {' or '.join(listening.given[other]['addresses']) or 'any address'}."

    return await at_once({f"{one} {other}": call(one, other) for one, other in dict.fromkeys(calls)})


def _grouped(findings: Iterable[tuple[str, str]]) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for name, finding in findings:
        hosts.setdefault(finding, []).append(name)
    return [f"{', '.join(names)}: {finding}" for finding, names in hosts.items()]
