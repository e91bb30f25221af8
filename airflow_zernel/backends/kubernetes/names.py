"""The labels that lead from an object back to its task, and from a task to its objects."""

from __future__ import annotations

import hashlib
import re

from airflow_zernel.backends.kubernetes.api.resources import Object, dig
from airflow_zernel.core.record import Record

PREFIX = "airflow-zernel/"
FORMAT = f"{PREFIX}format"
DEPLOYMENT = f"{PREFIX}deployment"
JOB = f"{PREFIX}job"
GENERATION = f"{PREFIX}generation"
PART = f"{PREFIX}part"  # of a ConfigMap: record, code or plan
EXPIRES = f"{PREFIX}expires"  # of a finished record, in Unix time

DNS_NAME = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
LABEL_WORD = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_GENERATION_IN_NAME = re.compile(r".*-([0-9a-f]{16}-\d+)(?:-|$)")


def label_value(text: str) -> str:
    """The text itself if a label can hold it. Otherwise what can be kept of it, and a hash to keep it distinct."""
    if re.fullmatch(LABEL_WORD, text, re.ASCII):
        return text
    kept = re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[:54]
    return f"{kept}-{hashlib.sha256(text.encode()).hexdigest()[:8]}".lstrip("_.-")


def job_metadata(record: Record) -> Object:
    """For what belongs to every generation. Annotations keep the exact values, which labels cannot always hold."""
    task = record.task
    ids = {f"{PREFIX}dag-id": task.dag_id, f"{PREFIX}task-id": task.task_id, f"{PREFIX}run-id": task.run_id}
    labels = {FORMAT: "1", JOB: record.slot, DEPLOYMENT: task.deployment, **ids}
    if task.map_index >= 0:
        labels[f"{PREFIX}map-index"] = str(task.map_index)
    return {"labels": {key: label_value(value) for key, value in labels.items()}, "annotations": ids}


def generation_metadata(record: Record) -> Object:
    metadata = job_metadata(record)
    metadata["labels"][GENERATION] = str(record.generation)
    return metadata


def generation_key(name: str) -> str | None:
    """The slot's hash and the generation's number. Every controller keeps them in the names of what it makes."""
    match = _GENERATION_IN_NAME.match(name)
    return match[1] if match else None


def generation_in(name: str, slot: str) -> int | None:
    """Return the generation in the name of one of the slot's objects, or None for any other name."""
    digest, _, generation = (generation_key(name) or "").partition("-")
    return int(generation) if generation and slot.endswith(f"-{digest}") else None


def name_label(selector: str) -> tuple[str, str]:
    """From a selector with `LABEL={name}` in it, return that label, and the selector for any job's pods."""
    return selector.partition("={name}")[0].rpartition(",")[2], selector.replace("={name}", "")


def by_name(item: Object) -> str | None:
    return generation_key(item["metadata"]["name"])


def by_subject(event: Object) -> str | None:
    return generation_key(dig(event, "involvedObject", "name") or "")
