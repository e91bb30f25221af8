"""Take one job through a seeded series of faults under a real Airflow, and time each recovery.

scripts/test -n 0 -s benchmarks/soak --seed 1 --faults 20
"""

import itertools
import os
import random
import time

import pytest

from airflow_zernel.triggers.base import WORKER_EXIT_SECONDS
from benchmarks.kit.tail import logged_at
from benchmarks.soak.arenas import SCRIPT, STOP_GRACE, Folder, HostArena, PodArena
from benchmarks.soak.report import Result
from tests.support import workspace
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.optin, pytest.mark.exclusive, pytest.mark.timeout(4 * 3600)]

# The job must not run out of steps before the faults do. Nodes that are cut off together train on for a while.
STEPS_PER_FAULT, SPARE_STEPS = 40, 1500
FAULTS_PER_BASELINE = 7
TIMEOUT = 240
DAG = "from airflow.sdk import DAG\nfrom {} import {} as Task\nwith DAG(DAG_ID):\n    Task(task_id='it', **{})"


@pytest.fixture(params=["hosts", "pods"])
def arena(request):
    need = request.getfixturevalue
    return HostArena(need("hosts")) if request.param == "hosts" else PodArena(need("cluster"), need("namespace"))


@pytest.fixture
def stack(request, monkeypatch):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # an installed package is compiled only once
    monkeypatch.setenv("PYTHONPATH", str(workspace.CHECKOUT), prepend=os.pathsep)  # for the empty task
    return request.getfixturevalue("airflow")


def test_a_job_ends_with_the_weights_of_an_undisturbed_run(stack, arena, results, pytestconfig):
    chance = random.Random(pytestconfig.getoption("seed"))
    faults = mix(arena.faults(), pytestconfig.getoption("faults"), chance)
    result = results[arena.name] = Result(planned=len(faults))
    soak = Soak(stack, arena, result)

    baselines = range(0, len(faults), FAULTS_PER_BASELINE)
    for number, fault in enumerate(faults):
        soak.train_for(chance.randint(6, 12) if number else 20)
        if number in baselines:
            soak.measure_baselines(phase=(baselines.index(number) + 0.5) / len(baselines))
        soak.suffer(fault, node=chance.randrange(2))
    returned = soak.finish()

    is_identical = soak.folder.weights() == soak.undisturbed.weights()
    result.weights = "Identical to an undisturbed run's" if is_identical else "DIFFERENT from an undisturbed run's"
    print(f"{arena.name}: the task returned {returned}")
    assert is_identical
    assert "starting over" not in soak.task.log()
    assert (soak.task.try_number, returned["restarts"]) == (1, len(faults))


def mix(kinds, count, chance):
    """Every kind comes up, but a silence seldom, since its wait is long and always the same."""
    quick = [fault for fault in kinds if fault.kind != "Silence"]
    faults = list(itertools.islice(itertools.cycle(kinds + 4 * quick), count))
    chance.shuffle(faults)
    return faults


class Soak:
    def __init__(self, airflow, arena, result):
        self.arena, self.result, self.folder, self.undisturbed = arena, result, Folder(), None
        self.steps = result.planned * STEPS_PER_FAULT + SPARE_STEPS
        (self.folder.here / "pace").touch()
        arguments = {
            "script": SCRIPT.name,
            "args": [self.folder.there, f"--steps={self.steps}"],
            "nodes": 2,
            "launcher": "direct",
            "checkpoint_dir": f"{self.folder.there}/checkpoints",
            "resume_args": ["--resume", "{checkpoint}"],
            "metric_patterns": {"step": r"^step (\d+)", "loss": r"loss (\S+)"},
            "max_restarts": result.planned,
            "stop_grace": STOP_GRACE,
            **arena.arguments,
        }
        files = {SCRIPT.name: SCRIPT.read_text()}
        dag = airflow.write_dag(DAG.format("airflow_zernel", "ZernelTrainOperator", arguments), files)
        self.task = dag.trigger().task("it")
        self.empty = airflow.write_dag(DAG.format("benchmarks.soak.empty_task", "Empty", {}))

    def train_for(self, steps):
        """Until the current generation has taken this many, and a trigger is watching it. It then holds still."""

        def has_trained():
            taken = self.folder.steps()
            return sum(step.born == taken[-1].born for step in taken) >= steps

        self._wait(has_trained, f"{steps} steps")
        (self.folder.here / "hold").touch()
        self._wait(lambda: f"-{self.result.healed + 1} is now running" in self.task.log(), "a trigger")
        time.sleep(max(logged_at(self.task, "trigger ") + WORKER_EXIT_SECONDS - time.time(), 0))  # until it may fire

    def suffer(self, fault, node):
        (self.folder.here / "hold").unlink()
        strike = fault.aim(self.folder, node)
        began = time.time()
        repair = strike()
        first = self._wait(lambda: next((step for step in self.folder.steps() if step.born > began), None), "a restart")
        self.result.recoveries[fault.kind, fault.name].append(first.at - began)
        self.result.loads.append(os.getloadavg()[0])
        what = f"{self.arena.name} {self.result.healed}: {fault.name}"
        print(f"{what}, at {began:.2f}: step {first.number:.0f} after {first.at - began:.1f} s")
        if callable(repair):
            (self.folder.here / "hold").touch()
            repair()
            (self.folder.here / "hold").unlink()

    def measure_baselines(self, phase):
        """Between the faults, so that they meet the same load.

        A triggerer passes events on once a second, and a fault comes at any `phase` of that second.
        """
        folder, began = Folder(), time.time()
        self.arena.launch_bare(folder, 1 if self.undisturbed else self.steps)
        self.undisturbed = self.undisturbed or folder
        bare = folder.steps()[0].at - began
        resume = self.empty.trigger({"after": 1 + phase}).task("it").wait(timeout=TIMEOUT).xcom()
        self.result.bare.append(bare)
        self.result.resumes.append(resume)
        print(f"{self.arena.name}: bare relaunch {bare:.1f} s, empty task resumed after {resume:.1f} s")

    def finish(self):
        (self.folder.here / "pace").unlink()
        return self.task.wait(timeout=TIMEOUT).xcom()

    def _wait(self, condition, what):
        def check():
            assert self.task.state not in ("failed", "success"), f"the task has ended:\n{self.task.log()[-6000:]}"
            return condition()

        return wait_until(check, lambda: f"{what}. The log ends:\n{self.task.log()[-6000:]}", TIMEOUT)
