"""Find out, on all hosts at once and before anything starts, whether a job could run."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from typing import Any

from airflow_zernel.backends.hosts.placing import Survey
from airflow_zernel.backends.remote.pool import Answers, Pool, at_once
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.log import Log

NETWORK_ADVICE = "Training needs every TCP port open between the hosts. Check their firewalls, or set interface=."


def usable_hosts(survey: Survey, needed: int, log: Log) -> list[str]:
    """Return the usable hosts, the free ones first. A host with a problem fails only a job that needs it."""
    reports, missing = survey.reports.given, survey.reports.missing
    usable = [name for name, report in reports.items() if not report.problems]
    silent = [error for error in missing.values() if isinstance(error, Unreachable)]
    problems = _grouped((name, problem) for name, report in reports.items() for problem in report.problems)
    problems += [str(error) for error in missing.values()]
    if len(usable) + len(silent) < needed:
        heading = f"The job needs {needed} host{'s' * (needed > 1)}, and {len(usable)} can run it."
        raise Refused("\n".join([heading, *problems]))
    for problem in problems:
        log.warning(f"Not using {problem}")
    for warning in _grouped((name, warning) for name in usable for warning in reports[name].warnings):
        log.warning(warning)
    return sorted(usable, key=lambda name: name not in survey.free)


async def check_network(pool: Pool, usable: list[str], needed: int, interface: str | None, log: Log) -> None:
    """Try the connections that a job opens first, and those that a spare would open in a node's place."""
    nodes, spares = usable[:needed], usable[needed:]
    listening = await pool.ask_all(usable, "preflight.listen", interface=interface)
    ring = zip(nodes, [*nodes[1:], nodes[0]], strict=True)
    pairs = [*((name, nodes[0]) for name in nodes[1:]), *ring]
    spare_pairs = [pair for name in spares for pair in ((name, nodes[0]), (nodes[-1], name))]
    failures, spare_failures = await asyncio.gather(
        _failures(pool, listening, pairs), _failures(pool, listening, spare_pairs)
    )
    if refusals := list(filter(None, failures.complete().values())):
        raise Refused("\n".join([*refusals, NETWORK_ADVICE]))
    # A spare that has gone silent since is passed over when it is needed.
    for failure in filter(None, spare_failures.given.values()):
        log.warning(f"{failure} A job that uses this spare may not start. {NETWORK_ADVICE}")


async def _failures(pool: Pool, listening: Answers[Any], pairs: list[tuple[str, str]]) -> Answers[str | None]:
    async def connect(one: str, other: str) -> str | None:
        if other in listening.missing:
            raise listening.missing[other]
        if await pool.ask(one, "preflight.connect", **listening.given[other]):
            return None
        return f"{one}: cannot reach {other} at {' or '.join(listening.given[other]['addresses']) or 'any address'}."

    return await at_once({f"{one} {other}": connect(one, other) for one, other in dict.fromkeys(pairs)})


def _grouped(findings: Iterable[tuple[str, str]]) -> list[str]:
    hosts: dict[str, list[str]] = {}
    for name, finding in findings:
        hosts.setdefault(finding, []).append(name)
    return [f"{', '.join(names)}: {finding}" for finding, names in hosts.items()]
