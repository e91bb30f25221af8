"""The test bed's Kubernetes nodes and their faults are real."""

import socket

import pytest

from tests.support.waiting import holds_for, wait_until

pytestmark = [pytest.mark.long, pytest.mark.exclusive]


@pytest.fixture
def pod(cluster, namespace):
    """Gives the status of a pod that sleeps on node2."""
    container = {"name": "main", "image": cluster.image, "command": ["sleep", "602"]}
    spec = {"nodeName": "node2", "restartPolicy": "Never", "containers": [container]}
    cluster.create({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "it"}, "spec": spec}, namespace)

    def status():
        return cluster.get("Pod", "it", namespace)["status"]

    wait_until(lambda: status()["phase"] == "Running", "the pod to run", timeout=120)
    return status


def test_a_power_cut_is_silent_and_ends_the_node_s_pods(nodes, pod):
    def has_heard_nothing():
        with pytest.raises(BlockingIOError):
            kubelet.recv(1, socket.MSG_DONTWAIT)
        return True

    with socket.create_connection((pod()["hostIP"], 10250)) as kubelet:
        nodes.power_off("node2")
        holds_for(has_heard_nothing, "the connection looks open", 2)
    nodes.power_on("node2")

    wait_until(lambda: pod()["phase"] == "Failed", "the kubelet to miss the pod")
    assert not nodes.processes("node2", "sleep 602")


def test_an_unplugged_node_runs_on(nodes, pod):
    def is_ready():
        return any(each["type"] == "Ready" and each["status"] == "True" for each in pod()["conditions"])

    nodes.unplug("node2")
    wait_until(lambda: not is_ready(), "the cluster to miss the node", timeout=120)
    assert nodes.processes("node2", "sleep 602")
    nodes.plug("node2")
    wait_until(is_ready, "the pod to be ready again", timeout=120)
