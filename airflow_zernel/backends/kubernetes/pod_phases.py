"""For the pod phase sensor: whether a job's or a selector's pods have reached a phase, and whether they still can."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from airflow_zernel.backends.kubernetes.api.client import Rejected, wait_at_most
from airflow_zernel.backends.kubernetes.api.informer import ALL, Label, Query, everything, observe
from airflow_zernel.backends.kubernetes.api.resources import PODS, Object
from airflow_zernel.backends.kubernetes.backend import KubernetesBackend
from airflow_zernel.backends.kubernetes.common import names
from airflow_zernel.core import defaults
from airflow_zernel.core.errors import BadSpec, Unreachable
from airflow_zernel.core.log import Log
from airflow_zernel.core.model import Model, Name

Phase = Literal["Pending", "Running", "Succeeded", "Failed", "Unknown"]
CAN_BECOME = {
    "Pending": {"Pending", "Running", "Succeeded", "Failed", "Unknown"},
    "Running": {"Running", "Succeeded", "Failed", "Unknown"},
    "Unknown": {"Running", "Succeeded", "Failed", "Unknown"},
    "Succeeded": {"Succeeded"},
    "Failed": {"Failed"},
}
# A job's verdict is not a change of any pod, so it is also looked for at this interval.
RECHECK_SECONDS = 15
# Lets a burst of changes be looked at once.
DEBOUNCE_SECONDS = 0.2


def _as_phases(value: Any) -> Any:
    words = value.split(",") if isinstance(value, str) else value
    return [str(word).strip().capitalize() for word in words] if isinstance(words, list | tuple | set) else value


class PodCondition(Model):
    """The pods and the phases to wait for, in the form that a trigger stores. `PodConditionArguments` has the rules."""

    job: str | None = None
    label_selector: str | None = None
    phases: list[str]
    match: str = defaults.POD_MATCH


class PodConditionArguments(Model):
    """What a user may give the sensor."""

    job: Annotated[Name, names.OBJECT_NAME] | None = None
    label_selector: Name | None = None
    phases: Annotated[list[Phase], Field(min_length=1), BeforeValidator(_as_phases)]
    match: Literal["all", "any"]

    def as_condition(self) -> PodCondition:
        return PodCondition(**self.model_dump())

    @model_validator(mode="after")
    def _check_one(self) -> PodConditionArguments:
        if bool(self.job) == bool(self.label_selector):
            raise ValueError("Give exactly one of job and label_selector.")
        return self


class PhaseResult(NamedTuple):
    """Whether a `PodCondition` holds, and a sentence for the log."""

    state: Literal["reached", "impossible", "waiting"]
    message: str
    pods: Mapping[str, str] = {}  # their phases, by name


def judge(condition: PodCondition, pods: Mapping[str, str], expected: int = 1) -> PhaseResult:
    """Compare pods' phases, by name, with the condition. `expected` is how many pods there will be."""
    wanted, missing = set(condition.phases), max(expected - len(pods), 0)
    there = [name for name, phase in pods.items() if phase in wanted]
    past = sorted(name for name, phase in pods.items() if not CAN_BECOME[phase] & wanted)
    counts = [f"{count} {phase}" for phase, count in sorted(Counter(pods.values()).items())]
    summary = f"Pods: {', '.join([*counts, f'{missing} not there yet'] if missing else counts)}."
    if there and (condition.match == "any" or (len(there) == len(pods) and not missing)):
        return PhaseResult("reached", summary, pods)
    if past and (condition.match == "all" or (len(past) == len(pods) and not missing)):
        why = f"Pod {past[0]} is {pods[past[0]]}, so it will never be {' or '.join(condition.phases)}."
        return PhaseResult("impossible", f"{why} {summary}", pods)
    return PhaseResult("waiting", summary, pods)


async def snapshot(backend: KubernetesBackend, condition: PodCondition) -> PhaseResult:
    """Look at the pods once."""
    try:
        if condition.job:
            return await _snapshot_of_job(backend, condition, condition.job)
        return judge(
            condition, _phases(await backend.client.list(PODS, backend.namespace, condition.label_selector or ""))
        )
    except Unreachable as error:
        return PhaseResult("waiting", str(error))
    except Rejected as error:
        if error.status == 400:
            raise BadSpec(f"label_selector: {error}") from None
        raise


async def wait(backend: KubernetesBackend, condition: PodCondition, log: Log) -> PhaseResult:
    """Wait for a final result. The watch only says when to look again, so poking gives the same answers."""
    changed, said = asyncio.Event(), None
    if condition.job:
        query = Query(PODS, backend.namespace, names.JOB, Label(names.JOB))
    else:
        query = Query(PODS, backend.namespace, condition.label_selector or "", everything)
    async with observe(backend.credentials, query, condition.job or ALL, changed.set) as view:
        while (result := await snapshot(backend, condition)).state == "waiting":
            view.raise_if_broken()
            if result.message != said:
                log.info(said := result.message)
            await wait_at_most(RECHECK_SECONDS, changed)
            await asyncio.sleep(DEBOUNCE_SECONDS)
            changed.clear()
        return result


async def _snapshot_of_job(backend: KubernetesBackend, condition: PodCondition, job: str) -> PhaseResult:
    record = await backend.records.read(job)
    if not record:
        return PhaseResult("waiting", f"There is no job {job} in the namespace {backend.namespace} yet.")
    if record.verdict:  # Its pods may have been cleaned up, and each ends as the job does.
        phase = "Succeeded" if record.state == "succeeded" else "Failed"
        if phase in condition.phases:
            return PhaseResult("reached", f"Job {job} has ended: {record.state}.")
        never = f"so its pods will never be {' or '.join(condition.phases)}"
        return PhaseResult("impossible", f"Job {job} has ended ({record.state}), {never}.")
    found = await backend.job_pods(record)
    if found.deleted_job:
        return PhaseResult("impossible", f"The {found.deleted_job} has been deleted.")
    result = judge(condition, _phases(found.pods), found.expected)
    return result._replace(state="waiting") if result.state == "impossible" and found.may_be_replaced else result


def _phases(pods: list[Object]) -> dict[str, str]:
    """A pod that is being deleted does not count: it ends as Succeeded if it exits 0 when it is evicted."""
    kept = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
    return {pod["metadata"]["name"]: pod["status"].get("phase", "Pending") for pod in kept}
