"""Take one job through a seeded series of faults under a real Airflow, and time each recovery.

tests/testbed/testbed exec .venv/bin/pytest benchmarks/soak -s --seed 1
"""

import os
import random
import shutil
import sys
import time
from pathlib import Path
from statistics import median

import pytest
from tabulate import tabulate

from benchmarks.soak.arenas import SCRIPT, STOP_GRACE, Folder, HostArena, PodArena
from tests.support import workspace
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.optin, pytest.mark.exclusive, pytest.mark.timeout(4 * 3600)]

STEPS_PER_FAULT = 50
FAULTS_PER_BASELINE = 7
PATIENCE = 900


@pytest.fixture(params=["hosts", "pods"])
def arena(request):
    need = request.getfixturevalue
    return HostArena(need("hosts")) if request.param == "hosts" else PodArena(need("cluster"), need("namespace"))


@pytest.fixture
def stack(request):
    plugins = workspace.folder("airflow") / "plugins"
    plugins.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("empty_task.py"), plugins)
    return request.getfixturevalue("airflow")


def test_a_job_ends_with_the_weights_of_an_undisturbed_run(stack, arena, pytestconfig):
    chance, count = random.Random(pytestconfig.getoption("seed")), pytestconfig.getoption("faults")
    faults = (arena.faults() * count)[:count]
    chance.shuffle(faults)
    limit = time.monotonic() + 60 * pytestconfig.getoption("minutes")
    soak = Soak(stack, arena, count)

    for number, fault in enumerate(faults):
        if soak.bare and time.monotonic() > limit:
            break
        soak.train_for(chance.randint(25, 35) if number else 50)
        soak.suffer(fault, node=chance.randrange(2))
        if number % FAULTS_PER_BASELINE == 0:
            soak.measure_baselines()
    returned = soak.finish()
    undisturbed = Folder()
    arena.launch_bare(undisturbed, soak.steps)

    say(f"\n{arena.name}\n{soak.report()}\nreturned: {returned}")
    say(f"weights: {soak.folder.weights()}, and undisturbed: {undisturbed.weights()}")
    assert soak.folder.weights() == undisturbed.weights()
    assert "starting over" not in soak.task.log()
    assert (soak.task.try_number, returned["restarts"]) == (1, len(soak.recoveries))
    assert len(soak.recoveries) == count, "the time ran out"


class Soak:
    def __init__(self, airflow, arena, faults):
        self.arena, self.folder, self.steps = arena, Folder(), (faults + 2) * STEPS_PER_FAULT
        self.recoveries, self.bare, self.resumes, self.loads = [], [], [], []
        (self.folder.here / "pace").touch()
        arguments = {
            "script": SCRIPT.name,
            "args": [self.folder.there, f"--steps={self.steps}"],
            "nodes": 2,
            "launcher": "direct",
            "checkpoint_dir": f"{self.folder.there}/checkpoints",
            "resume_args": ["--resume", "{checkpoint}"],
            "metric_patterns": {"step": r"^step (\d+)", "loss": r"loss (\S+)"},
            "max_restarts": faults,
            "stop_grace": STOP_GRACE,
            **arena.arguments,
        }
        source = (
            "from airflow.sdk import DAG\nfrom {} import {} as Task\nwith DAG(DAG_ID):\n    Task(task_id='it', **{})"
        )
        self.empty = airflow.write_dag(source.format("empty_task", "Empty", {}))
        files = {SCRIPT.name: SCRIPT.read_text()}
        dag = airflow.write_dag(source.format("airflow_zernel", "ZernelTrainOperator", arguments), files)
        self.task = dag.trigger().task("it")

    def train_for(self, steps):
        """Until the current generation has taken this many, and a trigger is watching it."""

        def has_trained():
            taken = self.folder.steps()
            return sum(step.born == taken[-1].born for step in taken) >= steps and self.task.state == "deferred"

        self._wait(has_trained, f"{steps} steps")

    def suffer(self, fault, node):
        began = time.time()
        repair = fault.inject(self.folder, node)
        first = self._wait(lambda: next((step for step in self.folder.steps() if step.born > began), None), "a restart")
        self.recoveries.append((fault, first.at - began))
        self.loads.append(os.getloadavg()[0])
        outcome = f"step {first.number:.0f} after {first.at - began:.1f} s"
        say(f"{self.arena.name} {len(self.recoveries)}: {fault.name}, node {node}: {outcome}")
        if repair:
            repair()

    def measure_baselines(self):
        """Between the faults, so that they meet the same load. The job holds still meanwhile."""
        (self.folder.here / "hold").touch()
        folder, began = Folder(), time.time()
        self.arena.launch_bare(folder, 1)
        self.bare.append(folder.steps()[0].at - began)
        self.resumes.append(self.empty.trigger().wait(timeout=PATIENCE).task("it").xcom())
        say(f"{self.arena.name}: bare launch {self.bare[-1]:.1f} s, empty resume {self.resumes[-1]:.1f} s")
        (self.folder.here / "hold").unlink()

    def finish(self):
        (self.folder.here / "pace").unlink()
        return self.task.wait(timeout=PATIENCE).xcom()

    def report(self):
        target = 1.5 * median(self.bare) + median(self.resumes)
        rows = [_row("bare relaunch", self.bare), _row("empty deferred task resumed", self.resumes)]
        for name, kind in sorted({(fault.name, fault.kind) for fault, _ in self.recoveries}, key=lambda pair: pair[1]):
            times = [seconds for fault, seconds in self.recoveries if fault.name == name]
            met = "" if kind == "silence" else f"{sum(seconds <= target for seconds in times)} of {len(times)}"
            rows.append([*_row(f"{name} ({kind})", times), met])
        table = tabulate(rows, ["", "Times", "Median, s", "Range, s", f"Within {target:.1f} s"], "github")
        return f"{table}\nload average {min(self.loads):.1f} to {max(self.loads):.1f} on {os.cpu_count()} cores"

    def _wait(self, condition, what):
        def check():
            assert self.task.state not in ("failed", "success"), f"the task has ended:\n{self.task.log()[-6000:]}"
            return condition()

        return wait_until(check, lambda: f"{what}. The log ends:\n{self.task.log()[-6000:]}", PATIENCE, 0.3)


def say(text):
    """To standard error, which `-s` shows even from the workers of pytest-xdist."""
    print(text, file=sys.stderr, flush=True)


def _row(name, times):
    return [name, len(times), f"{median(times):.1f}", f"{min(times):.1f} to {max(times):.1f}"]
