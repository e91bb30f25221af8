"""The request for Slurm, and the reading of its answers, with no cluster."""

from datetime import timedelta

import pytest

from airflow_zernel import targets
from airflow_zernel.agent.snapshot import Fault, Node, Snapshot
from airflow_zernel.backends.slurm.state import snapshot_of
from airflow_zernel.bridge.registry import backend_for, stored_backend_for
from airflow_zernel.core.decide import conclude
from airflow_zernel.core.errors import BadSpec
from tests.support.driving import new_record


def flags(target=None, script_lines=None, **spec):
    record = new_record(**spec)
    if script_lines:
        record = record.replace(spec=record.spec.replace(launcher="sbatch", sbatch_options=script_lines))
    backend = stored_backend_for(backend_for(targets.slurm(**(target or {}))).target)
    return set(backend.plan(record).partition("sbatch:")[2].splitlines()[0].split())


def test_each_rank_gets_a_cpu_and_the_warning_leaves_the_whole_grace():
    target = {"time_limit": timedelta(hours=4), "gpu_type": "h100", "constraint": "ib"}

    assert flags(target, nodes=2, gpus_per_node=8, stop_grace=300) == {
        *("--nodes=2", "--ntasks=16", "--ntasks-per-node=8", "--gpus-per-node=h100:8", "--constraint=ib"),
        *("--time=240", "--signal=B:USR2@320", "--no-requeue", "--export=ALL"),
    }


def test_the_target_wins_over_the_script_also_where_they_use_rival_options():
    lines = {"mem-per-cpu": "2G", "partition": "old", "time": "1-0", "cpus-per-task": "2", "job-name": "x"}

    chosen = flags({"memory": "64GB", "partition": "new", "cpus": 16}, lines, procs_per_node=4)

    assert {"--mem=64G", "--partition=new", "--time=1-0", "--cpus-per-task=4", "--ntasks-per-node=4"} <= chosen
    assert not [flag for flag in chosen if flag.startswith(("--mem-per-cpu", "--job-name"))]


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ({"time_limit": 60}, "60 s leave no time to train"),
        ({"time_limit": "4h"}, "time_limit"),
        ({"memory": 64}, "memory: should be a whole number with a unit"),
        ({"gpu_type": "h100"}, "Set gpus_per_node"),
        ({"sbatch_args": ["-N4"]}, "leave out --nodes"),
        ({"sbatch_args": ["--gres=gpu:2"]}, "leave out --gres"),
        ({"sbatch_args": ["--requeue"]}, "leave out --requeue"),
        ({"sbatch_args": ["--array=1-3"]}, r"\.expand\(\)"),
        ({"sbatch_args": ["--exclusive", "train.sh"]}, "not 'train.sh'"),
        ({"sbatch_args": "--exclusive"}, "should be a list"),
        ({"container": "docker"}, "'apptainer' or 'pyxis'"),
        ({"container": "pyxis"}, "image: this is required"),
        ({"jump_conn_id": "bastion"}, "need a conn_id"),
    ],
)
def test_a_wrong_argument_is_named(target, said):
    with pytest.raises(BadSpec, match=said):
        flags(target)


def facts(state, *, output=(), marks=(), down=(), has_begun=True, **node):
    node = {"stamp": 1, "status": None, "is_over": False, "was_signalled": True, "start_errors": [], **node}
    return {
        "submission": {"at": 0, "nodes": 1, "stop_grace": 5, "attempts": 1, "id": "7"},
        "claim": {"id": "7", "hosts": ["n1"]} if has_begun else {"id": None, "hosts": []},
        "marks": list(marks),
        "row": None,
        "end": {"at": 0, "state": state, "reason": "None", "down": list(down)},
        "output": list(output),
        "outage": None,
        "nodes": [node] if has_begun else [],
    }


def said(why):
    return [f"slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-01-02T03:04:05 {why}***"]


@pytest.mark.parametrize(
    ("seen", "presence", "causes"),
    [
        (facts("CANCELLED"), "ended", ["cancelled"]),
        (facts("CANCELLED", marks=["stop", "forced"]), "ended", []),
        (facts("CANCELLED", marks=["time_limit"]), "ended", ["cancelled"]),
        (facts("CANCELLED", down=["n1"]), "vanished", ["cancelled", "node_lost"]),
        (facts("TIMEOUT"), "ended", ["time_limit"]),
        (facts("COMPLETED", is_over=True), "ended", []),
        (facts("NODE_FAIL", down=["n1"], was_signalled=False), "vanished", ["node_lost"]),
        (facts("NODE_FAIL", was_signalled=False), "ended", ["node_lost"]),
        # Slurm has forgotten these, since Airflow was down.
        (facts(None, output=said("")), "ended", ["cancelled"]),
        (facts(None, output=said("DUE to SIGNAL Terminated ")), "ended", ["cancelled"]),
        (facts(None, output=said("DUE TO PREEMPTION ")), "ended", ["preempted"]),
        (facts(None, output=said("DUE TO TIME LIMIT ")), "ended", ["time_limit"]),
        (facts(None, output=said("DUE TO JOB REQUEUE ")), "ended", ["preempted"]),
        (facts(None, has_begun=False), "ended", ["unknown"]),
    ],
)
def test_the_end_of_a_job_is_read(seen, presence, causes):
    snapshot = snapshot_of(seen, [{"state": "running"} if seen["nodes"] else None])

    (node,) = snapshot.nodes
    assert (node.presence, [fault.cause for fault in (snapshot.fault, node.fault) if fault]) == (presence, causes)
    assert not snapshot.says("succeeded")


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_job_that_never_began_may_have_been_cancelled_by_slurm_itself(has_begun):
    fault = snapshot_of(facts("CANCELLED", has_begun=has_begun), [None]).fault

    assert (fault.cause, "or by Slurm" in fault.message) == ("cancelled", not has_begun)


def test_a_node_that_was_signalled_has_not_ended_until_slurm_says_why():
    seen = {**facts(None, is_over=True), "end": None}

    assert snapshot_of(seen, [{"state": "stopped"}]).nodes[0].presence == "up"


@pytest.mark.parametrize(
    ("reason", "partition", "is_for_ever"),
    [
        ("QOSMaxWallDurationPerJobLimit", "a", True),
        ("QOSMinGRES", "a", True),
        ("PartitionTimeLimit", "a", True),
        ("PartitionTimeLimit", "a,b", False),
        ("QOSMaxGRESPerUser", "a", False),
        ("AssocGrpGRES", "a", False),
        ("ReqNodeNotAvail, Reserved for maintenance", "a", False),
    ],
)
def test_only_a_reason_that_cannot_pass_fails_a_waiting_job(reason, partition, is_for_ever):
    row = ["7", "PENDING", "N/A", partition, "name", reason]
    snapshot = snapshot_of({**facts(None, has_begun=False), "claim": None, "end": None, "row": row}, [None])

    assert (bool(snapshot.fault), reason in snapshot.waiting, snapshot.is_queued) == (is_for_ever, True, True)


def allocations_of(steps, **spec):
    """Return how many a job gets, if each saves a checkpoint and ends at the time limit with the next step."""
    record = new_record(checkpoint_dir="/checkpoints", max_restarts=0, **spec)
    for count, step in enumerate(steps, 1):
        status = {"state": "stopped", "step": step, "ran": 100, "saved": 90, "checkpoint": "/checkpoints/last"}
        ended = Snapshot((Node(0, "ended", "n1", status=status),), fault=Fault("time_limit", "It is over."))
        if (record := conclude(record.replace(hosts=[], started=True), ended, 0).record).verdict:
            return count
    return None


def test_time_limits_are_free_for_as_long_as_the_job_gets_further():
    assert allocations_of(range(100, 5000, 100)) is None
    assert allocations_of([100] * 50, resume_args=["{checkpoint}"]) is None  # its steps may begin again in each epoch


def test_a_job_that_does_not_resume_is_not_given_allocations_for_ever():
    assert allocations_of([100, 98, 99, 100]) == 3
    assert allocations_of([100, 200], resume="never") == 1
