"""What a `ZernelJobSensor` asks about a job, and how it is answered, in a poke and in a trigger alike."""

from __future__ import annotations

import contextlib
import math
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from airflow_zernel.core.backend import Backend
from airflow_zernel.core.backoff import Backoff
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.job import read_named
from airflow_zernel.core.log import Log
from airflow_zernel.core.model import Model, Name, matching
from airflow_zernel.core.record import Diagnosis
from airflow_zernel.core.status import END_STATES, read_status
from airflow_zernel.runtime import outcome


def _from_output(value: Any) -> Any:
    return value.get("job", value) if isinstance(value, dict) else value


JobName = Annotated[
    str,
    BeforeValidator(_from_output),
    matching(
        r"[a-z0-9-]+|\w+/[a-z0-9][a-z0-9.-]*",
        "should be the job that a training task returned, as in train.output['job']",
    ),
]


class Question(Model):
    job: JobName
    until: Literal["running", "checkpoint", "succeeded", "ended"] = "succeeded"
    after: Name | None = None

    @property
    def is_foreign(self) -> bool:
        return "/" in self.job

    @model_validator(mode="after")
    def _check_together(self) -> Question:
        if self.after and self.until != "checkpoint":
            raise ValueError("after: it names the checkpoint that is no longer new, so it needs until='checkpoint'.")
        if self.is_foreign and self.until == "checkpoint":
            raise ValueError("until: a job that something else started has no agent to tell of its checkpoints.")
        return self


class Answer(Model):
    kind: Literal["not_yet", "yes", "never", "failed"]  # `never`: the job succeeded without it
    message: str
    value: dict[str, Any] = Field(default_factory=dict)
    diagnosis: Diagnosis | None = None


def answers(backend: Backend, question: Question, log: Log) -> AsyncGenerator[Answer, None]:
    """One soon, and more for as long as they are wanted."""
    return _about_foreign(backend, question) if question.is_foreign else _about_ours(backend, question, log)


async def _about_ours(backend: Backend, question: Question, log: Log) -> AsyncGenerator[Answer, None]:
    backoff = Backoff(first=1.0)
    while True:
        record = await read_named(backend, question.job, log, math.inf)  # the sensor's own timeout is the limit
        status = await read_status(backend, record, with_progress=True)
        # Whoever follows a job has the last word on how it ends.
        state = "stopping" if status.state in END_STATES and not status.is_final else status.state
        state = "running" if state == "stopping" and status.outcome == "succeeded" else state
        value = {**outcome.summary(status.record), "state": state}
        is_new = status.has_saved and value["checkpoint"] not in (None, question.after)
        diagnosis = status.diagnosis if status.is_final else None
        yield _answer(question, value, diagnosis, status.waiting, has_new_checkpoint=is_new)
        await backoff.sleep()


async def _about_foreign(backend: Any, question: Question) -> AsyncGenerator[Answer, None]:
    if backend.target["type"] != "kubernetes":
        raise BadSpec(f"job: {question.job!r} names a Kubernetes object, so target should be targets.kubernetes(...).")
    from airflow_zernel.backends.kubernetes.manifests.foreign import watch_object

    async with contextlib.aclosing(watch_object(backend, *question.job.split("/"))) as changes:
        async for state, reason in changes:
            failure = Diagnosis(cause="unknown", message=f"{question.job} failed. {reason}".strip())
            value = {"job": question.job, "state": state}
            yield _answer(question, value, failure if state == "failed" else None, reason)


def _answer(
    question: Question,
    value: dict[str, Any],
    diagnosis: Diagnosis | None,
    note: str | None,
    *,
    has_new_checkpoint: bool = False,
) -> Answer:
    state = value["state"]
    message = f"Job {question.job} {'has ended:' if state in END_STATES else 'is'} {state}. {note or ''}".strip()
    if diagnosis and question.until != "ended":
        return Answer(kind="failed", message=message, diagnosis=diagnosis)
    is_met = {
        "running": state in ("running", "succeeded"),
        "checkpoint": has_new_checkpoint,
        "succeeded": state == "succeeded",
        "ended": state in END_STATES,
    }
    if is_met[question.until]:
        return Answer(kind="yes", message=message, value=value)
    if state == "succeeded":
        return Answer(kind="never", message=f"Job {question.job} has succeeded with no new checkpoint.")
    return Answer(kind="not_yet", message=message)
