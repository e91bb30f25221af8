"""A record as the text that a target stores. This is the one place where older formats are migrated."""

from __future__ import annotations

from airflow_zernel.core.errors import UnreadableRecord
from airflow_zernel.core.record import Record


def dump_record(record: Record) -> str:
    return record.model_dump_json()


def load_record(text: str, slot: str, revision: str) -> Record | UnreadableRecord:
    try:
        return Record.model_validate_json(text).replace(revision=revision)
    except ValueError:
        message = f"The record of job {slot} cannot be read. If a newer airflow-zernel wrote it, upgrade this one."
        return UnreadableRecord(message, slot, revision, is_damaged=False)
