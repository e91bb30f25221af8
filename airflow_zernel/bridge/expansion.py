"""Tells which arguments of an expanded task came from an upstream task. DAG files import this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from airflow.sdk import XComArg


def upstream_values(task: Any, fields: Iterable[str], context: Mapping[str, Any]) -> Iterator[Any]:
    """Yield what `expand_kwargs` took from an upstream task. Airflow marks such values only for `expand`."""
    dag = task.get_dag()
    mapped: Any = dag.task_dict.get(task.task_id) if dag else None
    if not getattr(mapped, "is_mapped", False):
        return
    is_function = hasattr(mapped, "op_kwargs_expand_input")
    given = (mapped.op_kwargs_expand_input if is_function else mapped.expand_input).value
    if isinstance(given, Sequence):
        given = given[context["ti"].map_index]
    if not isinstance(given, XComArg):
        return
    values = task.op_kwargs if is_function else {name: getattr(task, name) for name in fields}
    shared = mapped.partial_kwargs["op_kwargs"] if is_function else mapped.partial_kwargs
    yield from (value for name, value in values.items() if name not in shared or value is not shared[name])
