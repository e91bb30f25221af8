"""Whether a job's or a selector's pods have reached a phase, and whether they still can."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from airflow_zernel.backends.kubernetes import names
from airflow_zernel.backends.kubernetes.api.client import Rejected, wait_at_most
from airflow_zernel.backends.kubernetes.api.informer import Label, Query, observe
from airflow_zernel.backends.kubernetes.api.resources import PODS, Object
from airflow_zernel.backends.kubernetes.backend import KubernetesBackend, kind_of
from airflow_zernel.backends.kubernetes.building.options import ObjectName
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
RECHECK = 15
# Lets a burst of changes be looked at once.
CALM = 0.2


def _as_phases(value: Any) -> Any:
    words = value.split(",") if isinstance(value, str) else value
    return [str(word).strip().capitalize() for word in words] if isinstance(words, list | tuple | set) else value


class Question(Model):
    job: ObjectName | None = None
    label_selector: Name | None = None
    phases: Annotated[list[Phase], Field(min_length=1), BeforeValidator(_as_phases)]
    match: Literal["all", "any"] = "all"

    @model_validator(mode="after")
    def _check_one(self) -> Question:
        if bool(self.job) == bool(self.label_selector):
            raise ValueError("Give exactly one of job and label_selector.")
        return self


class Answer(NamedTuple):
    state: Literal["reached", "impossible", "waiting"]
    message: str
    pods: Mapping[str, str] = {}  # their phases, by name


def judge(question: Question, pods: Mapping[str, str], expected: int = 1) -> Answer:
    """`expected` is how many pods there will be at least."""
    wanted, missing = set(question.phases), max(expected - len(pods), 0)
    there = [name for name, phase in pods.items() if phase in wanted]
    past = sorted(name for name, phase in pods.items() if not CAN_BECOME[phase] & wanted)
    counts = [f"{count} {phase}" for phase, count in sorted(Counter(pods.values()).items())]
    summary = f"Pods: {', '.join([*counts, f'{missing} not there yet'] if missing else counts)}."
    if there and (question.match == "any" or (len(there) == len(pods) and not missing)):
        return Answer("reached", summary, pods)
    if past and (question.match == "all" or (len(past) == len(pods) and not missing)):
        why = f"Pod {past[0]} is {pods[past[0]]}, so it will never be {' or '.join(question.phases)}."
        return Answer("impossible", f"{why} {summary}", pods)
    return Answer("waiting", summary, pods)


async def look(backend: KubernetesBackend, question: Question) -> Answer:
    try:
        if question.job:
            return await _look_at_job(backend, question, question.job)
        return judge(
            question, _phases(await backend.client.list(PODS, backend.namespace, question.label_selector or ""))
        )
    except Unreachable as error:
        return Answer("waiting", str(error))
    except Rejected as error:
        if error.status == 400:
            raise BadSpec(f"label_selector: {error}") from None
        raise


async def wait(backend: KubernetesBackend, question: Question, log: Log) -> Answer:
    """The watch only tells when to look again, so that waiting and poking give the same answers."""
    changed, said = asyncio.Event(), None
    if question.job:
        query = Query(PODS, backend.namespace, names.JOB, Label(names.JOB))
    else:
        query = Query(PODS, backend.namespace, question.label_selector or "", _everyone)
    async with observe(backend.credentials, query, question.job or "all", changed.set):
        while (answer := await look(backend, question)).state == "waiting":
            if answer.message != said:
                log.info(said := answer.message)
            await wait_at_most(RECHECK, changed)
            await asyncio.sleep(CALM)
            changed.clear()
        return answer


async def _look_at_job(backend: KubernetesBackend, question: Question, job: str) -> Answer:
    record = await backend.records.read(job)
    if not record:
        return Answer("waiting", f"There is no job {job} in the namespace {backend.namespace} yet.")
    if record.verdict:  # Its pods may have been cleaned up, and each ends as the job does.
        phase = "Succeeded" if record.state == "succeeded" else "Failed"
        if phase in question.phases:
            return Answer("reached", f"Job {job} has ended: {record.state}.")
        never = f"so its pods will never be {' or '.join(question.phases)}"
        return Answer("impossible", f"Job {job} has ended ({record.state}), {never}.")
    pods = await backend.client.list(PODS, backend.namespace, backend.pod_selector(record))
    if record.spec.manifest:  # Its controller decides how many pods there are, and whether one is replaced.
        answer = judge(question, _phases(pods))
        return answer._replace(state="waiting") if answer.state == "impossible" else answer
    kind = kind_of(record)
    answer = judge(question, _phases([pod for pod in pods if kind.node_of(pod) is not None]), record.spec.nodes)
    if record.spec.wait_for_completion:  # Its task may yet restart it, and will give the verdict if not.
        return answer._replace(state="waiting") if answer.state == "impossible" else answer
    if record.started and not pods and not await backend.client.get(kind.resource, backend.namespace, kind.name):
        return Answer("impossible", f"The {kind.resource.kind} {kind.name} has been deleted.")
    return answer


def _phases(pods: list[Object]) -> dict[str, str]:
    """A pod that is being deleted does not count: it ends as Succeeded if it exits 0 when it is evicted."""
    kept = (pod for pod in pods if "deletionTimestamp" not in pod["metadata"])
    return {pod["metadata"]["name"]: pod["status"].get("phase", "Pending") for pod in kept}


def _everyone(pod: Object) -> str:
    return "all"
