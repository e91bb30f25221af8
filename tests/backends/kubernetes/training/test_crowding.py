"""Jobs that get only some of their pods, on a cluster with no gang scheduler."""

import pytest

from tests.support.waiting import wait_until

pytestmark = [pytest.mark.long, pytest.mark.exclusive]


def test_two_jobs_that_each_hold_half_of_their_pods_both_finish(ns, nodes, monkeypatch):
    monkeypatch.setattr("airflow_zernel.core.crowding.PATIENCE", 15)
    monkeypatch.setattr("airflow_zernel.core.crowding.PAUSE", 5)

    def placed():
        return [pod for pod in ns.list("Pod") if pod["spec"].get("nodeName")]

    def start(task_id, priority=None):
        options = {"priority_class": priority} if priority else {}
        return ns.start(options=options, task_id=task_id, nodes=2, gpus_per_node=nodes.gpus, procs_per_node=1)

    for name in ("node2", "node3"):
        nodes.cordon(name)
    first = start("first")
    wait_until(lambda: len(placed()) == 1, "the first job to hold a node")
    # So that the next free node goes to the second job.
    ahead = ns.create_global("PriorityClass", "scheduling.k8s.io/v1", value=1, preemptionPolicy="Never")
    second = start("second", ahead)
    wait_until(lambda: len(ns.list("Pod")) == 4, "the second job's pods")
    nodes.uncordon("node2")
    wait_until(lambda: len({pod["metadata"]["labels"]["job-name"] for pod in placed()}) == 2, "each to hold a node")

    assert [task.value["restarts"] for task in (first, second)] == [0, 0]
    assert "Only 1 of the job's 2 nodes have a place. It gives back" in first.log + second.log
    assert [task.log.count("hello from rank") for task in (first, second)] == [2, 2]
    ns.wait_until_clean()
