"""The `controller` marker: a test of a real controller is selected only on a cluster where that runs."""

import functools
import json
import os
import shutil

from tests.support.commands import run_command

# What each controller's admission webhook guards. A CRD alone does not show that anything runs.
GUARDED = {
    "training-operator": "pytorchjobs",
    "trainer": "trainjobs",
    "jobset": "jobsets",
    "kueue": "workloads",
    "volcano": "queues",
}


def pytest_configure(config):
    config.addinivalue_line("markers", "controller(name): selected only if the cluster runs that real controller")


def pytest_collection_modifyitems(config, items):
    lacking = [item for item in items if not all(runs(mark.args[0]) for mark in item.iter_markers("controller"))]
    config.hook.pytest_deselected(items=lacking)
    items[:] = [item for item in items if item not in lacking]


def runs(controller):
    return GUARDED[controller] in _guarded_resources()


@functools.cache
def _guarded_resources():
    kubeconfig = os.environ.get("ZERNEL_TEST_KUBECONFIG")
    if not (kubeconfig and shutil.which("kubectl")):
        return set()
    listing = run_command("kubectl", "--kubeconfig", kubeconfig, "get", "validatingwebhookconfigurations", "-o", "json")
    webhooks = [each for item in json.loads(listing.stdout)["items"] for each in item.get("webhooks", [])]
    return {resource for each in webhooks for rule in each.get("rules", []) for resource in rule["resources"]}
