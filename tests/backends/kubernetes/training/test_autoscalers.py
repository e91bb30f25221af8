"""Which pods opt out of an autoscaler's evictions. No autoscaler runs here, and no GKE."""

import pytest

from airflow_zernel.backends.kubernetes.training.building.autoscalers import SAFE_TO_EVICT
from airflow_zernel.backends.kubernetes.training.strategy import builder_for
from airflow_zernel.core.log import NoLog
from tests.backends.kubernetes.offline import REQUIRED, draft, pod

SPOT, CLASS = "cloud.google.com/gke-spot", "cloud.google.com/compute-class"


def spot_term(operator):
    return {"matchExpressions": [{"key": SPOT, "operator": operator, "values": ["true"]}]}


def node_affinity(field, rules):
    return {"pod_template": {"affinity": {"nodeAffinity": {field: rules}}}}


CASES = {
    "Spot by selector": ({"node_selector": {SPOT: True}}, None),
    "Spot required": (node_affinity(REQUIRED, {"nodeSelectorTerms": [spot_term("In")]}), None),
    "Spot preferred": (
        node_affinity(
            "preferredDuringSchedulingIgnoredDuringExecution", [{"weight": 1, "preference": spot_term("In")}]
        ),
        None,
    ),
    "Spot tolerated": ({"tolerations": [{"key": SPOT, "operator": "Equal", "value": "true"}]}, None),
    "Spot ruled out": (node_affinity(REQUIRED, {"nodeSelectorTerms": [spot_term("NotIn")]}), "false"),
    "a custom compute class": ({"node_selector": {CLASS: "cheap-l4"}}, None),
    "a built-in compute class": ({"node_selector": {CLASS: "Accelerator"}}, "false"),
    "the user allows it": ({"annotations": {SAFE_TO_EVICT: True}}, "true"),
    "the template allows it": (
        {"pod_template": {"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}, "spec": {}}},
        "true",
    ),
    "the user insists on Spot": ({"annotations": {SAFE_TO_EVICT: False}, "node_selector": {SPOT: True}}, "false"),
}


@pytest.mark.parametrize(("options", "value"), CASES.values(), ids=CASES)
def test_the_opt_out_yields_to_the_user_and_to_nodes_that_cannot_give_it(options, value):
    annotations = pod(options)["metadata"]["annotations"]
    assert (annotations.get(SAFE_TO_EVICT), annotations["karpenter.sh/do-not-disrupt"]) == (value, "true")


@pytest.mark.parametrize(
    ("template", "opts_out"),
    [
        ({"spec": {}}, True),
        ({"spec": {"nodeSelector": {SPOT: "true"}}}, False),
        ({"metadata": {"annotations": {SAFE_TO_EVICT: "true"}}}, False),
    ],
)
def test_a_trainjobs_runtime_counts_as_the_users_word(template, opts_out):
    builder = builder_for(draft({"kind": "TrainJob", "runtime": "own"})[1])
    node = {"name": "node", "template": {"spec": {"template": template}}}
    builder._runtime = {"spec": {"template": {"spec": {"replicatedJobs": [node]}}}}

    assert (SAFE_TO_EVICT in str(builder.job((), NoLog()))) == opts_out
