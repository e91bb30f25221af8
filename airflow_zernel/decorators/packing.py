"""Turns a call of a function into JSON: its source and its arguments."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from airflow_zernel.core.errors import BadSpec
from airflow_zernel.decorators.excerpt import Excerpt


def pack_call(
    function: Callable[..., Any], args: Collection[Any], kwargs: Mapping[str, Any], context: Mapping[str, Any]
) -> str:
    """Return the call as JSON. As in TaskFlow, a missing argument that is named like a context key gets its value."""
    signature = inspect.signature(function)
    given = signature.bind_partial(*args, **kwargs).arguments
    named = (name for name, each in signature.parameters.items() if each.kind != each.VAR_KEYWORD)
    kwargs = {**kwargs, **{name: context[name] for name in named if name in context and name not in given}}
    for name, value in signature.bind_partial(*args, **kwargs).arguments.items():
        try:
            json.dumps(value, default=_plain)
        except (TypeError, ValueError) as error:
            raise BadSpec(
                f"{function.__name__}(): its argument {name} goes to the nodes as JSON, but {error}. "
                "Pass text, numbers, lists and dicts, such as the path of the data."
            ) from None
    return json.dumps({**Excerpt(function).as_json(), "args": list(args), "kwargs": kwargs}, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, bytes):  # the outputs of a mapped task
        return list(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
