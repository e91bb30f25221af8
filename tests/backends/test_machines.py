"""Machines that break, go dark or are cut off, and the spares that take their place."""

import re

import pytest

from airflow_zernel.agent.causes import CAUSES
from tests.support.scripts import COUNTER
from tests.support.sites import JOB, LOCAL, PYTORCHJOB, SSH, on
from tests.support.waiting import holds_for, wait_until

LOST_AFTER = 8


def counting(folder, gate):
    where = {"args": [folder, gate], "checkpoint_dir": str(folder), "resume_args": ["{checkpoint}"]}
    return {"launcher": "direct", "nodes": 2, "stop_grace": 1, **where}


def placements(task):
    return re.findall(r"^Starting \S+ on (.*)\.", task.log, re.MULTILINE)


def resumed_steps(task):
    return [int(step) for step in re.findall(r"restart 1 begins at step (\d+)", task.log)]


@pytest.fixture
def pool_job(runner, site, hosts, shared):
    target = site.arguments(hosts=hosts.names, lost_after=LOST_AFTER)
    return runner.start(COUNTER, **counting(shared.there, site.gate), **target).wait_for_log("restart 0 saved")


@on(SSH)
def test_a_host_with_a_faulty_gpu_is_replaced_by_a_spare(runner, site, hosts):
    source = "import socket; assert socket.gethostname() != 'gpu1', 'GPU has fallen off the bus'"
    task = runner.run(source, nodes=2, launcher="direct", max_restarts=1, **site.arguments(hosts=hosts.names))
    assert task.value["restarts"] == 1
    assert placements(task) == ["gpu1, gpu2", "gpu3, gpu2"]
    assert "after hardware (rank 0 on gpu1)" in task.log
    assert CAUSES["hardware"].advice not in task.log


@pytest.mark.long
@on(SSH)
@pytest.mark.exclusive
def test_node_0_loses_power_and_is_cleaned_before_it_is_used_again(site, hosts, pool_job):
    task = pool_job
    hosts.power_off("gpu1")
    task.wait_for_log("restart 1 saved")
    assert placements(task) == ["gpu1, gpu2", "gpu3, gpu2"]
    assert "node_lost (gpu1)" in task.log
    assert "Node 1 keeps what it has prepared" in task.log
    first, second = resumed_steps(task)
    assert first == second >= 5

    hosts.power_on("gpu1")
    wait_until(lambda: hosts.processes("gpu1", "runpy.run_path"), "the task to reach gpu1 again")
    hosts.power_off("gpu3")
    hosts.power_on("gpu3")
    task.wait_for_log("restart 2 saved")
    assert "node_lost (gpu3)" in task.log
    assert len(hosts.console("gpu1", f"ls {site.state_dir}/jobs/*").stdout.split()) == 1
    assert sorted(placements(task)[-1].split(", ")) == ["gpu1", "gpu2"]
    site.open_gate()
    assert task.value["restarts"] == 2


@pytest.mark.long
@on(SSH)
@pytest.mark.exclusive
def test_a_host_that_is_cut_off_never_trains_beside_its_replacement(site, hosts, shared, pool_job):
    hosts.isolate("gpu2")
    pool_job.wait_for_log("restart 1 saved", timeout=200)
    assert placements(pool_job) == ["gpu1, gpu2", "gpu1, gpu3"]
    assert not hosts.processes("gpu2", site.gate)
    steps = [line.split() for file in shared.here.glob("steps-*") for line in file.read_text().splitlines()]
    times = {restart: [float(at) for which, at in steps if which == restart] for restart in "01"}
    assert max(times["0"]) < min(times["1"])
    site.open_gate()
    assert pool_job.value["restarts"] == 1


@pytest.mark.long
@on(SSH)
@pytest.mark.exclusive
def test_a_host_that_is_cut_off_from_airflow_alone_is_not_replaced(site, hosts, pool_job):
    hosts.cut_from_airflow("gpu2")
    hosts.cut_connections("gpu2")
    pool_job.wait_for_log("Waiting:")
    holds_for(lambda: "stopping" not in pool_job.log, "the job runs", LOST_AFTER + 12)
    hosts.heal()
    site.open_gate()
    assert pool_job.value["restarts"] == 0


@pytest.fixture
def pod_job(runner, site):
    def start(**more):
        arguments = {**counting(f"/mnt/{site.namespace}", site.gate), **more}
        return runner.start(COUNTER, **arguments, **site.arguments(volumes={"/mnt": site.shared_volume()}))

    return start


@pytest.mark.long
@on(JOB, PYTORCHJOB)
def test_an_evicted_pod_restarts_all_of_them_together_and_costs_nothing(site, pod_job):
    task = pod_job(nodes=4 if site.kind == "Job" else 2, max_restarts=0).wait_for_log("restart 0 saved")
    before = site.live()
    site.cluster.evict(sorted(before)[-1], site.namespace)
    task.wait_for_log("restart 1 begins", count=len(before), timeout=200)
    assert len(set(resumed_steps(task))) == 1
    assert resumed_steps(task)[0] >= 5
    wait_until(lambda: not set(site.live()) & set(before), "the first pods to be gone")
    site.open_gate()
    assert task.value["restarts"] == 1
    assert "after preempted" in task.log


@on(JOB)
def test_the_restart_after_a_node_s_fault_is_on_another_node(runner, site, nodes):
    """The pod is drawn to node1, so only the blame takes it elsewhere."""
    source = """
        import os
        print("running on", os.environ["NODE"])
        assert os.environ["ZERNEL_RESTART"] == "1", "CUDA error: uncorrectable ECC error encountered"
        """
    on_node1 = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["node1"]}]}
    wish = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 10, "preference": on_node1}]}
    own_node = {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}
    template = {"affinity": {"nodeAffinity": wish}, "containers": [{"name": "main", "env": [own_node]}]}
    task = runner.run(source, launcher="direct", max_restarts=1, **site.arguments(pod_template=template))

    assert task.value["restarts"] == 1
    first, second = re.findall(r"running on (node\d)", task.log)
    assert first == "node1" != second
    assert "hardware (rank 0 on node1)" in task.log


@pytest.mark.long
@on(LOCAL, JOB)
@pytest.mark.parametrize("handles_it", [False, True])
def test_a_sigterm_to_the_script_s_own_process_is_a_preemption(runner, site, handles_it):
    source = f"""
        import os, signal, time
        from airflow_zernel import training

        if {handles_it}:
            training.stopping()
        if os.environ["ZERNEL_RESTART"] == "0":
            os.kill(os.getpid(), signal.SIGTERM)
            while not training.stopping():
                time.sleep(0.05)
        """
    task = runner.run(source, launcher="direct", max_restarts=0, **site.arguments())
    assert task.value["restarts"] == 1
    assert "after preempted" in task.log


@pytest.mark.long
@pytest.mark.parametrize("then_fails", [False, True])
def test_a_script_s_sigterm_to_its_own_worker_is_no_preemption(runner, site, then_fails):
    source = f"""
        import multiprocessing, time
        from airflow_zernel import training

        def work(ready):
            while not training.stopping():
                ready.set()
                time.sleep(0.05)

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            ready = context.Event()
            worker = context.Process(target=work, args=(ready,))
            worker.start()
            ready.wait()
            worker.terminate()
            worker.join()
            if {then_fails}:
                raise ValueError("a bad batch")
        """
    task = runner.run(source, launcher="direct", **site.arguments())
    assert task.diagnosis["cause"] == "user_error" if then_fails else task.value["state"] == "succeeded"
    assert "Restarting" not in task.log
