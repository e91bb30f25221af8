"""A job heals in place while Airflow is down, and Airflow catches up afterwards."""

import json

import pytest

from tests.backends.kubernetes.training.test_controllers import queue_in
from tests.support.sites import JOB, PYTORCHJOB, SLURM, SSH, on
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.exclusive, pytest.mark.timeout(900)]

# It knows nothing of the provider. It waits for its gate, and then loses its connection once at each of `CRASH_AT`.
DDP = """
    import hashlib, os, pathlib, sys, time
    import torch, torch.distributed as dist

    gate, folder, resume = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3:]
    os.umask(0)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
    optimizer, done = torch.optim.Adam(model.parameters()), 0
    if resume:
        state = torch.load(resume[0])
        model.load_state_dict(state["model"]), optimizer.load_state_dict(state["optimizer"])
        done = state["step"]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    print("started by try", os.environ["TRY"], "at step", done)
    while not os.path.exists(gate):
        time.sleep(0.1)

    for step in range(done + 1, 41):
        torch.manual_seed(1000 * step + rank)
        inputs = torch.randn(8, 8)
        optimizer.zero_grad()
        (parallel(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if rank == 0 and step % 5 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, folder / f"checkpoints/step-{step}.pt")
        crashed = folder / f"crashed-{step}"
        if rank == step % 2 and str(step) in os.environ["CRASH_AT"].split() and not crashed.exists():
            crashed.touch()
            raise RuntimeError("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE)")
    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    (folder / f"weights-{rank}").write_text(hashlib.sha256(weights).hexdigest())
    dist.barrier()
    dist.destroy_process_group()
    """


def start(job, crash_at, **arguments):
    shared = "/shared" if hasattr(job.site, "namespace") else job.site.hosts.shared.there
    return job.trigger(
        source=DDP,
        launcher="auto",
        env={"CRASH_AT": crash_at},
        checkpoint_dir=f"{shared}/{job.name}/checkpoints",
        resume_args=["{checkpoint}"],
        setup="umask 0; echo setting up",
        **arguments,
    ).wait_until_training()


def weights(job):
    return [file.read_text() for file in sorted(job.here.glob("weights-*"))]


def crash_three_times_with_airflow_down(job, while_down=lambda: None, **arguments):
    airflow, undisturbed = job.airflow, type(job)(job.airflow, job.site)
    start(job, "12 23 34", **arguments).task.wait_until_its_worker_has_left(1)
    airflow.scheduler.kill()  # Now and then it hangs on SIGTERM.
    airflow.triggerer.stop()
    job.site.open_gate()
    wait_until(lambda: len(weights(job)) == 2 and all(weights(job)), "the end of the training", timeout=400)
    while_down()
    for part in (airflow.scheduler, airflow.triggerer):
        part.start()

    job.task.wait("success", timeout=300)
    log = job.task.wait_for_log("has ended: succeeded").log()
    assert (job.task.try_number, job.task.xcom()["restarts"]) == (1, 3)
    assert (log.count("has restarted in place"), log.count("] setting up")) == (3, 2)
    assert all(f"[rank 1] started by try 1 at step {step}\n" in log for step in (10, 20, 30))

    job.site.wait_until_clean(job.slot)
    start(undisturbed, "", **arguments).site.open_gate()
    undisturbed.task.wait("success", timeout=300)
    assert weights(job) == weights(undisturbed)


@pytest.mark.long
@on(SSH, JOB, SLURM)
def test_three_crashes_change_no_weight(job):
    crash_three_times_with_airflow_down(job)


@pytest.mark.controller("kueue")
@pytest.mark.controller("training-operator")
@on(PYTORCHJOB)
def test_three_crashes_cost_one_admission(job, ns):
    def check_the_cluster():
        (workload,) = json.loads(ns.cluster.kubectl("get", "workloads", "-n", ns.name, "-ojson").stdout)["items"]
        events = [each for each in ns.list("Event") if each["reason"] == "Admitted"]
        assert sum(each.get("count") or 1 for each in events) == 1
        assert not any(each["type"] in ("Evicted", "Requeued") for each in workload["status"]["conditions"])
        assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in ns.list("Pod")] == [0, 0]

    crash_three_times_with_airflow_down(job, check_the_cluster, gpus_per_node=1, target=queue_in(ns, "kueue"))
