"""Real frameworks lose a node, and end as if they had not. Opt in with `tests/testbed/testbed install-frameworks`."""

import os
import re
from pathlib import Path

import pytest

from tests.support import bed
from tests.support.sites import SSH, on

FRAMEWORKS = bed.TRAIN_PYTHON.parents[2] / "frameworks"
TRAININGS = Path(__file__).parent / "trainings"

pytestmark = [
    pytest.mark.optin,
    pytest.mark.timeout(1500),
    pytest.mark.skipif(not os.environ.get("ZERNEL_TEST_FRAMEWORKS"), reason="opt-in: set ZERNEL_TEST_FRAMEWORKS=1"),
]


def said(task, words):
    return [float(each) for each in re.findall(rf"^\[rank 0\] {words} (\S+)", task.log, re.MULTILINE)]


@on(SSH)
@pytest.mark.parametrize(
    ("script", "resumed", "steps", "arguments"),
    [
        ("trl_lora", "checkpoint-8", {8}, {"args": ["{checkpoint_dir}", FRAMEWORKS / "distilgpt2"]}),
        ("accelerate_loop", "step_8", {8}, {}),
        ("lightning_module", "epoch=1-step=8.ckpt", {8}, {}),
        ("fsdp2_async_save", "step-8", {8}, {}),
        # The newest file cannot show that it is whole, so it counts only once it has been seen to finish.
        ("xgboost_rounds", ".ubj", {5, 9}, {"checkpoint_pattern": "model_{step}.ubj"}),
    ],
    ids=["TRL", "Accelerate", "Lightning", "FSDP2", "XGBoost"],
)
def test_a_killed_node_costs_only_the_steps_since_the_last_save(runner, site, hosts, script, resumed, steps, arguments):
    shared = hosts.new_shared_folder()

    def start(name):
        defaults = {"args": ["{checkpoint_dir}"], "resume_args": ["{checkpoint}"], "launcher": "direct", "nodes": 2}
        return runner.start(
            script=f"{script}.py",
            code=TRAININGS,
            checkpoint_dir=f"{shared.there}/{name}",
            env={"PAUSE": f"{shared.there}/pause", "HF_HUB_OFFLINE": "1"},
            stop_grace=1,
            **{**defaults, **arguments},
            **site.arguments(python=FRAMEWORKS / "bin/python"),
        )

    undisturbed = start("undisturbed").wait(600)
    assert undisturbed.value["restarts"] == 0
    (shared.here / "pause").touch()
    task = start("disturbed").wait_for_log("[rank 0] paused", timeout=400).wait_for_log("Recognised the checkpoint")
    node = hosts.processes(site.names[1], f"{site.state_dir}/jobs/")
    hosts.console(site.names[1], f"kill -9 {' '.join(str(each.pid) for each in node)}", check=False)
    task.wait_for_log("Restarting all ranks", timeout=300)
    (shared.here / "pause").unlink()

    assert task.wait(600).value["restarts"] == 1
    assert re.search(rf"Resuming from \S+{re.escape(resumed)}\.", task.log)
    assert said(task, "began at step")[1] in steps
    assert said(task, "trained") == pytest.approx(said(undisturbed, "trained"), rel=1e-6)
    assert len(said(task, "trained")) == 1
