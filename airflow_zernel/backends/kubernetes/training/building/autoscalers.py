"""The annotations that keep an autoscaler from evicting a job's pods in order to save a node."""

from __future__ import annotations

from collections.abc import Iterator

from airflow_zernel.backends.kubernetes.api.resources import Object, dig

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
OPT_OUTS = {SAFE_TO_EVICT: "false", "karpenter.sh/do-not-disrupt": "true"}
GKE = "cloud.google.com/"
GKE_SPOT = (
    (f"{GKE}gke-spot", "true"),
    (f"{GKE}gke-preemptible", "true"),
    (f"{GKE}gke-provisioning", "spot"),
    (f"{GKE}gke-provisioning", "preemptible"),
)


def opt_outs(pod: Object) -> dict[str, str]:
    """Return those that the pod does not set itself, and that would not keep it from starting."""
    left_out = set(dig(pod, "metadata", "annotations") or ())
    if any(_forbids_extended_run_time(*label) for label in _wanted_labels(pod.get("spec") or {})):
        left_out.add(SAFE_TO_EVICT)
    return {key: value for key, value in OPT_OUTS.items() if key not in left_out}


def _forbids_extended_run_time(key: object, value: object) -> bool:
    """GKE Autopilot takes the annotation as a request for that, which Spot nodes and custom compute classes lack."""
    is_custom_class = key == f"{GKE}compute-class" and str(value).islower()  # unlike "Accelerator" or "Balanced"
    return is_custom_class or (key, value) in GKE_SPOT


def _wanted_labels(spec: Object) -> Iterator[tuple[object, object]]:
    """Yield the node labels that the pod requires, prefers or tolerates."""
    if isinstance(spec.get("nodeSelector"), dict):
        yield from spec["nodeSelector"].items()
    for rule in _mappings([dig(spec, "affinity", "nodeAffinity"), spec.get("tolerations")]):
        if rule.get("operator") == "Exists":
            yield rule.get("key"), "true"
        elif rule.get("operator") == "In" and isinstance(rule.get("values"), list):
            yield from ((rule.get("key"), value) for value in rule["values"])
        elif "value" in rule:
            yield rule.get("key"), rule["value"]


def _mappings(value: object) -> Iterator[Object]:
    """Yield the mappings at any depth. The API server has not checked their shape yet."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        yield from _mappings(item)
