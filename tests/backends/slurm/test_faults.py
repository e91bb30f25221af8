"""Time limits, preemption, cancellation and lost machines, on a real Slurm."""

import pytest

from airflow_zernel.exceptions import TrainingFailed
from tests.support.waiting import wait_until

QUICK = {"lost_after": 5}


def test_training_outlives_the_time_limit_with_its_whole_grace(train, site, slurm, running):
    """Slurm's own grace, KillWait, is 10 s here."""
    task = train(stop_grace=30, env={"SAVING": 12}, max_restarts=0).wait_for_log("training from 0", 2)
    first = running()

    slurm.bring_time_limit_near(first)

    task.wait_for_log("training from 10", 2)
    assert running().id != first.id
    site.open_gate()
    assert (task.value["restarts"], task.value["step"]) == (1, 11)
    assert f"after time_limit: Slurm job {first.id} has reached its time limit." in task.log


@pytest.mark.long
def test_a_job_that_would_only_begin_again_ends_at_the_time_limit(train, slurm, running):
    task = train(checkpoint_dir=None, resume_args=None, stop_grace=30).wait_for_log("training from 0", 2)

    slurm.bring_time_limit_near(running())

    assert task.diagnosis["cause"] == "time_limit"
    assert "it has no checkpoint_dir" in task.diagnosis["message"]


@pytest.mark.whole_slurm
@pytest.mark.parametrize("partition", ["preemptible", pytest.param("scavenger", marks=pytest.mark.long)])
def test_a_preempted_job_saves_waits_and_goes_on(train, site, slurm, partition):
    task = train({"partition": partition}, gpus_per_node=1, env={"SAVING": 2}, max_restarts=0)
    task.wait_for_log("training from 0", 2)

    give_back = slurm.occupy()

    task.wait_for_log("after preempted").wait_for_log(f"is pending in {partition}")
    assert len(site.jobs()) == 1
    give_back()
    task.wait_for_log("training from 10", 2)
    site.open_gate()
    assert task.value["restarts"] == 1


@pytest.mark.parametrize("saving", [0, pytest.param(600, marks=pytest.mark.long)], ids=["in time", "killed"])
def test_a_persons_scancel_is_not_undone(train, site, slurm, running, saving):
    task = train(env={"SAVING": saving}).wait_for_log("training from 0", 2)

    slurm.admin(f"scancel {running().id}")

    assert type(task.error) is TrainingFailed
    assert (task.diagnosis["cause"], task.log.count("is Slurm job")) == ("cancelled", 1)
    site.wait_until_quiet()


@pytest.mark.long
def test_a_persons_scancel_of_a_waiting_job_is_not_undone(train, site, slurm):
    task = train({"sbatch_args": ["--hold"]}).wait_for_log("someone has held it")

    slurm.admin(f"scancel {site.jobs()[0].id}")

    assert "cancelled" in str(task.error)
    assert task.log.count("is Slurm job") == 1


@pytest.mark.long
def test_our_own_stop_gives_more_grace_than_scancel_would(train, site):
    task = train(env={"SAVING": 12}).wait_for_log("training from 0", 2)

    task.mark("failed").wait()

    assert task.log.count("saved on SIGTERM") == 2
    site.wait_until_quiet()


@pytest.mark.whole_slurm
@pytest.mark.parametrize(
    ("nodes", "lost"), [(2, 1), pytest.param(2, 0, marks=pytest.mark.long), pytest.param(1, 0, marks=pytest.mark.long)]
)
def test_a_node_whose_power_is_cut_is_excluded(train, site, slurm, running, nodes, lost):
    task = train(QUICK, nodes=nodes, stop_grace=5).wait_for_log("training from 0", nodes)
    host = slurm.hosts_of(running())[lost]

    slurm.power_off(host)

    task.wait_for_log(f"after node_lost ({host})", timeout=240).wait_for_log("training from 1", nodes)
    assert f"ExcNodeList={host}" in slurm.admin(f"scontrol show job {running().id}")
    site.open_gate()
    assert task.value["restarts"] == 1


@pytest.mark.long
@pytest.mark.whole_slurm
def test_a_lone_node_that_slurm_has_given_up_is_stopped_through_the_disk(train, site, slurm, running):
    task = train(QUICK, nodes=1, stop_grace=5).wait_for_log("training from 0")
    (host,) = slurm.hosts_of(running())

    slurm.unplug(host)

    task.wait_for_log("training from 1", timeout=240)
    wait_until(lambda: not slurm.processes(host, site.gate), "the first job's rank to go")
    site.open_gate()
    assert task.value["restarts"] == 1


@pytest.mark.whole_slurm
def test_it_rides_out_the_controller_and_a_cut_connection(train, site, slurm):
    task = train().wait_for_log("training from 0", 2)

    slurm.stop_controller()
    slurm.cut_connections(slurm.login_host)
    site.open_gate()

    task.wait_for_log("has ended: succeeded")
    slurm.start()  # If the allocation has not ended by itself, the clean-up needs the controller to end it.
    assert (task.value["restarts"], task.log.count("training from 0")) == (0, 2)


@pytest.mark.long
@pytest.mark.whole_slurm
def test_it_rides_out_the_login_hosts_restart(train, site, slurm):
    task = train(QUICK).wait_for_log("training from 0", 2)

    slurm.power_off(slurm.login_host)
    task.wait_for_log("Waiting: slurm1")
    slurm.power_on(slurm.login_host)
    site.open_gate()

    assert (task.value["restarts"], task.log.count("training from 0")) == (0, 2)


@pytest.mark.long
@pytest.mark.whole_slurm
def test_a_submission_waits_for_the_controller(train, site, slurm):
    slurm.stop_controller()
    task = train().wait_for_log("Slurm does not answer")

    slurm.start()

    task.wait_for_log("training from 0", 2)
    assert len(site.jobs()) == 1
    site.open_gate()
    assert task.value["restarts"] == 0
