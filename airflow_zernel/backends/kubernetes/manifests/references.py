"""Whether a manifest refers to its job by name, and so would break under another. All of it is pure.

A name such as `resnet` also turns up in `resnet-50` and in `DATASET=resnet`, so only what a controller makes of the
name counts: its pods' host names, and the label that it gives them.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from airflow_zernel.backends.kubernetes.api.resources import Object, dig
from airflow_zernel.backends.kubernetes.manifests.kinds import JOB, KindRules

NAME_LABELS = (
    "job-name",
    "batch.kubernetes.io/job-name",
    "training.kubeflow.org/job-name",
    "jobset.sigs.k8s.io/jobset-name",
    "volcano.sh/job-name",
    "sparkoperator.k8s.io/app-name",
)
# A number, or what a shell or a format string puts one in for.
INDEX = r"(\d+\b|\$\w+|\$?\{[^}\s]*\}|\$\(\w+\)|%[ds])"


def needs_its_name(job: Object, kind: KindRules, others: list[Object]) -> bool:
    name = job["metadata"].get("name")
    if not name:
        return False
    parts = [part for item in (job, *others) for part in _parts({**item, "metadata": None})]
    mappings = [part for part in parts if isinstance(part, dict)]
    variables = [each["name"] for each in mappings if each.get("value") == name and isinstance(each.get("name"), str)]
    spelt = "|".join([rf"(?<![\w.-]){re.escape(name)}", *(rf"\$[({{]?{re.escape(each)}[)}}]?" for each in variables)])
    labels = "|".join(map(re.escape, NAME_LABELS))
    uses = [rf"(?<![\w-])({labels})==?({spelt})(?![\w.-])", *(f"({spelt})-{rest}" for rest in _host_names(job, kind))]
    pattern = re.compile("|".join(uses))
    texts = (part for part in parts if isinstance(part, str))
    return any(map(pattern.search, texts)) or any(_selects(each, job["kind"], name) for each in mappings)


def _host_names(job: Object, kind: KindRules) -> list[str]:
    """Patterns for what follows the job's name and a hyphen."""
    if kind is JOB:
        subdomain = dig(job, "spec", "template", "spec", "subdomain")
        return [rf"{INDEX}\.({re.escape(str(subdomain))}\b|[$%{{])"] if subdomain else []
    roles = [*kind.roles, *(role for path in kind.templates for role in _roles(job, path))]
    return [f"{re.escape(role.lower())}-{INDEX}" for role in roles]


def _roles(job: Object, path: str) -> list[str]:
    """The keys, or the names, of what the path's `*` stands for."""
    groups = dig(job, *path.partition(".*")[0].split(".")) if "*" in path else None
    if isinstance(groups, list):
        return [str(dig(group, "name")) for group in groups]
    return list(groups) if isinstance(groups, dict) else []


def _selects(mapping: Object, kind: str, name: str) -> bool:
    """Whether it holds a selector for the job's pods, or is a reference to the job, as an autoscaler has."""
    values = mapping.get("values")
    return (
        any(dig(mapping, field, label) == name for field in ("selector", "matchLabels") for label in NAME_LABELS)
        or (mapping.get("key") in NAME_LABELS and isinstance(values, list) and name in values)
        or (mapping.get("kind"), mapping.get("name")) == (kind, name)
    )


def _parts(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _parts(item)
