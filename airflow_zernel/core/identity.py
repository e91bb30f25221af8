"""The identity of a job's owner: its task, and the attempt at that task."""

from __future__ import annotations

import hashlib
import json
import re

from airflow_zernel.core.model import Model

SLOT_PATTERN = r"[a-z][a-z0-9-]{0,24}-[0-9a-f]{16}"


class Task(Model):
    """A task instance, across all of its tries and clears."""

    deployment: str
    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1

    @property
    def slot(self) -> str:
        """The task's place on a target: a DNS label that, with a generation's number, stays within 48 characters.

        It is derived, not remembered, since a crash can fall between submitting a job and saving its name.
        """
        key = json.dumps([self.deployment, self.dag_id, self.task_id, self.run_id, self.map_index])
        words = re.sub(r"[^a-z0-9]+", "-", f"{self.dag_id}-{self.task_id}".lower()).lstrip("-0123456789")
        return f"{words[:25].rstrip('-') or 'job'}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


class Attempt(Model):
    """One try. Airflow gives each a new, time-ordered `id`, and raises `max_tries` only on a clear."""

    id: str
    try_number: int
    max_tries: int

    @property
    def is_last(self) -> bool:
        return self.try_number > self.max_tries
