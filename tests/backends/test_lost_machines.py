"""A job whose machines are all taken away: when it heals, and what its task does when that is not safe."""

import re
import time
from datetime import timedelta

import pytest

from airflow_zernel import ZernelCancelOperator, ZernelCleanupOperator
from tests.support.fleets import LOST_AFTER, HostFleet, PodFleet
from tests.support.inprocess import Try
from tests.support.waiting import holds_for, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.exclusive]
LONG = pytest.mark.long
WAYS_OUT = ("airflow-zernel cancel --force", "ZernelCancelOperator(force=True)")


def on(*names):
    return pytest.mark.parametrize("fleet", names, indirect=True)


@pytest.fixture
def fleet(request, runner, monkeypatch):
    need = request.getfixturevalue
    monkeypatch.setattr("airflow_zernel.backends.remote.ssh.handshake.KEEPALIVE_SECONDS", 1)
    fleet = HostFleet(need("hosts"), runner) if request.param == "hosts" else PodFleet(need("nodes"), need("ns"))
    yield fleet
    fleet.open_gate()


def assert_names_the_way_out(text, machine):
    assert [each for each in (machine, *WAYS_OUT) if each not in text] == []


@on("hosts", "pods")
def test_a_lone_machine_that_is_cut_off_never_writes_beside_its_replacement(fleet):
    task = fleet.train()
    (lost,) = fleet.running_on()
    fleet.machines.unplug(lost)
    cut_at = time.time()

    fleet.wait_until_healed(task)
    assert fleet.last_step(0) > cut_at + LOST_AFTER, "it trained on until its lease was taken"
    wait_until(lambda: lost not in fleet.running_on(), "the machine to end its own ranks")
    fleet.open_gate()
    assert task.value["restarts"] == 1
    assert f"after node_lost ({lost})" in task.log
    fleet.assert_one_writer_at_a_time()


@LONG
@pytest.mark.parametrize(
    ("fleet", "fault"),
    [("hosts", "power_off"), ("hosts", "reboot"), ("pods", "power_off"), ("pods", "reboot"), ("pods", "reclaim")],
    indirect=["fleet"],
)
def test_a_job_heals_on_another_machine_when_its_only_one_goes(fleet, fault):
    task = fleet.train()
    (lost,) = fleet.running_on()
    getattr(fleet.machines, fault)(lost)

    fleet.wait_until_healed(task)
    (spare,) = fleet.running_on()
    assert spare != lost
    fleet.open_gate()
    assert task.value["restarts"] == 1
    assert re.search(rf"after (node_lost{'|preempted' * (fault == 'reclaim')}) \({lost}\)", task.log)
    fleet.assert_one_writer_at_a_time()


@LONG
@on("pods")
def test_a_drained_node_costs_no_restart_of_the_budget(fleet):
    task = fleet.train(max_restarts=0)
    (drained,) = fleet.running_on()
    fleet.machines.drain(drained, fleet.ns.name)

    fleet.wait_until_healed(task)
    assert drained not in fleet.running_on()
    fleet.open_gate()
    assert task.value["restarts"] == 1
    fleet.assert_one_writer_at_a_time()


@LONG
@on("pods")
@pytest.mark.parametrize("fault", ["power_off", "unplug"])
def test_a_job_of_two_nodes_heals_when_one_goes_for_good(fleet, fault):
    task = fleet.train(nodes=2)
    lost = fleet.running_on()[0]
    getattr(fleet.machines, fault)(lost)

    fleet.wait_until_healed(task, nodes=2)
    assert set(fleet.running_on()) == set(fleet.machines.names) - {lost}
    fleet.open_gate()
    assert task.value["restarts"] == 1
    fleet.assert_one_writer_at_a_time()


@LONG
@on("pods")
@pytest.mark.parametrize("fault", ["power_off", "unplug"])
def test_a_job_of_two_pods_heals_when_the_node_that_has_both_goes(fleet, fault):
    for other in ("node1", "node3"):
        fleet.machines.cordon(other)
    task = fleet.train(nodes=2, gpus_per_node=1)
    fleet.machines.uncordon("node1")
    getattr(fleet.machines, fault)("node2")

    fleet.wait_until_healed(task, nodes=2)
    wait_until(lambda: fleet.running_on() == ["node1"], "the job to run on the spare alone")
    fleet.open_gate()
    assert task.value["restarts"] == 1
    fleet.assert_one_writer_at_a_time()


@LONG
@on("hosts")
def test_a_job_of_two_hosts_heals_when_both_reboot(fleet):
    task = fleet.train(nodes=2)
    lost = fleet.running_on()
    for switch in (fleet.machines.power_off, fleet.machines.power_on):
        for host in lost:
            switch(host)

    fleet.wait_until_healed(task, nodes=2)
    fleet.open_gate()
    assert task.value["restarts"] == 1


@LONG
@on("hosts")
def test_a_pool_of_two_heals_when_its_first_host_dies(fleet):
    task = fleet.train(pool=["gpu1", "gpu2"])
    fleet.machines.power_off("gpu1")

    fleet.wait_until_healed(task)
    fleet.open_gate()
    assert task.value["restarts"] == 1


@LONG
@on("hosts", "pods")
def test_a_clear_replaces_a_job_that_is_cut_off_and_makes_no_twin(fleet):
    first = fleet.train(retries=1).drain().wait()
    (lost,) = fleet.running_on()
    fleet.machines.unplug(lost)

    second = first.clear(env={"EARLIER_STARTS": "1"}).wait_for_log("restart 0 saved", timeout=240)
    wait_until(lambda: lost not in fleet.running_on(), "the machine to end its own ranks")
    fleet.open_gate()
    assert second.value["restarts"] == 0
    assert "begins at step 0" not in second.log.rpartition("Submitting job")[2]
    fleet.assert_one_writer_at_a_time()


@LONG
@on("hosts")
def test_a_clean_up_stops_a_host_that_comes_back_after_its_successor_failed(fleet, runner):
    task = fleet.train(setup='[ "$ZERNEL_RESTART" = 0 ] || exit 1')
    (lost,) = fleet.running_on()
    fleet.machines.unplug(lost)
    assert "setup" in task.diagnosis["message"]
    task.state = "failed"
    fleet.machines.plug(lost)
    assert fleet.running_on() == [lost]

    def collected():
        cleanup = Try(runner, ZernelCleanupOperator, {"task_id": "cleanup", "target": task.operator.target}, "daily")
        return [each["action"] for each in cleanup.value if each["done"]]

    assert wait_until(collected, "the host to answer") == ["stop"]
    assert (fleet.running_on(), collected()) == ([], [])


@LONG
@on("hosts")
def test_a_pool_that_is_silent_as_a_whole_has_lost_no_machine(fleet):
    task = fleet.train()
    for host in fleet.machines.names:
        fleet.machines.cut_from_airflow(host)
    task.wait_for_log("Waiting:")
    holds_for(lambda: "stopping" not in task.log, "the job is left alone", 3 * LOST_AFTER)
    fleet.machines.heal()
    fleet.open_gate()
    assert task.value["restarts"] == 0


@LONG
@on("hosts", "pods")
def test_with_no_shared_checkpoint_the_log_names_the_way_out_and_run_timeout_ends_the_task(fleet):
    task = fleet.train(checkpoint_dir="/tmp/own", resume="never", max_restarts=3, run_timeout=timedelta(seconds=70))
    (lost,) = fleet.running_on()
    fleet.machines.power_off(lost)

    task.wait_for_log("It is not replaced, because")
    assert_names_the_way_out(task.log, lost)
    assert task.diagnosis["cause"] == "timeout"
    assert_names_the_way_out(str(task.error), lost)
    assert not fleet.running_on()


@LONG
@on("hosts")
def test_run_timeout_ends_the_task_when_a_pool_s_only_host_stays_dead(fleet):
    task = fleet.train(pool=["gpu1"], run_timeout=timedelta(seconds=30))
    fleet.machines.power_off("gpu1")

    assert task.diagnosis["cause"] == "timeout"
    assert_names_the_way_out(task.log, "gpu1")


@pytest.fixture
def blocked(fleet):
    """A task whose node is cut off. Each node has a /var/lib of its own, which looks like a shared disk to a pod."""
    task = fleet.train(volumes={"/own": "host:/var/lib"}, checkpoint_dir=f"/own/{fleet.ns.name}")
    (lost,) = fleet.running_on()
    fleet.machines.unplug(lost)
    task.wait_for_log("whose checkpoint_dir the other machines do not see", timeout=240)
    return task, lost


@LONG
@on("pods")
def test_a_node_that_does_not_see_the_lease_trains_only_once_the_cluster_has_given_the_other_up(fleet, blocked):
    task, lost = blocked
    assert_names_the_way_out(task.log, lost)
    holds_for(lambda: fleet.running_on() == [lost], "no twin starts", LOST_AFTER)
    fleet.machines.reclaim(lost)
    task.wait_for_log("restart 1 saved", timeout=240)
    fleet.open_gate()
    assert task.value["restarts"] == 1
    fleet.assert_one_writer_at_a_time()


@LONG
@on("pods")
def test_a_forced_cancel_and_a_clear_end_the_wait_for_such_a_node(fleet, blocked, runner):
    task, lost = blocked
    fleet.machines.power_off(lost)
    job = re.search(r"cancel --force ([\w-]+)", task.log)[1]

    arguments = {"task_id": "cancel", "job": job, "target": task.operator.target, "force": True}
    cancel = Try(runner, ZernelCancelOperator, arguments, "cancel")
    assert (cancel.value["state"], task.diagnosis["cause"]) == ("cancelled", "cancelled")
    fleet.open_gate()
    assert task.clear().value["state"] == "succeeded"
