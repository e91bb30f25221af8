"""Merge one part of a pod over another."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import Any

from airflow_zernel.backends.kubernetes.api.resources import CONTAINER_LISTS, Object

# An item with the same key replaces the earlier one whole: half of one volume and half of another is neither.
REPLACED_BY = {
    **dict.fromkeys(("env", "volumes", "imagePullSecrets", "resourceClaims"), "name"),
    "volumeMounts": "mountPath",
}
NODE_RULES: tuple[str, ...] = ("matchExpressions", "matchFields")
ADDED_UP = (
    "tolerations",
    "envFrom",
    "claims",
    "preferredDuringSchedulingIgnoredDuringExecution",
    "requiredDuringSchedulingIgnoredDuringExecution",  # a list only in affinities for other pods, where all must hold
)


def merge_all(layers: Iterable[Object]) -> Object:
    """Later layers win. None of them is changed, but the result may share parts with them."""
    return reduce(merge, layers, {})


def merge(under: Object, over: Object) -> Object:
    return {**under, **{key: _merge_field(key, under.get(key), value) for key, value in over.items()}}


def _merge_field(field: str, under: Any, over: Any) -> Any:
    if isinstance(under, dict) and isinstance(over, dict):
        return merge(under, over)
    if not (isinstance(under, list) and isinstance(over, list)):
        return over
    if field in REPLACED_BY:
        return list({item.get(REPLACED_BY[field], "").rstrip("/"): item for item in (*under, *over)}.values())
    if field in CONTAINER_LISTS:
        return list(merge(_by_name(under), _by_name(over)).values())
    if field == "nodeSelectorTerms":
        # A node must match any one term of each side, and so all of some pair of them.
        return [_both(first, second) for first in under for second in over] or under or over
    if field in ADDED_UP:
        return under + [item for item in over if item not in under]
    return over


def _by_name(items: list[Object]) -> Object:
    return {item.get("name", ""): item for item in items}


def _both(first: Object, second: Object) -> Object:
    if not (any(first.values()) and any(second.values())):
        return {}  # An empty term matches no node.
    rules = {key: first[key] + second[key] for key in NODE_RULES if key in first and key in second}
    return {**first, **second, **rules}
