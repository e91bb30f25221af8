"""Real frameworks are killed with SIGKILL all through a save, and then load whatever we call whole.

Those beyond PyTorch are opt-in: see test_frameworks.py. saves/killing.py does the killing and the loading.
"""

import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.agent.checkpoints.samples import SAVES, frameworks, frameworks_python, judge, node_pythons
from tests.support import workspace
from tests.support.commands import run_command

DCP, TRAINER = "torch.distributed.checkpoint", "Hugging Face Trainer"
SECONDS = 3000


class Way(NamedTuple):
    """A class in saves/, and what its second save must be taken for."""

    module: str
    layout: str
    source: str
    step: int | None = None
    path: str | None = None  # if it is not the source


WAYS = {
    "TorchSave": Way("with_torch", "torch.save", "step-2.pt"),
    "Distributed": Way("with_torch", DCP, "step-2"),
    "DistributedAsync": Way("with_torch", DCP, "step-2"),
    "DistributedInPlace": Way("with_torch", DCP, "last"),
    "HuggingFace": Way("with_frameworks", TRAINER, "checkpoint-2", 2),
    "HuggingFaceWithDeepSpeed": Way("with_frameworks", TRAINER, "checkpoint-2", 2),
    "TrlWithLora": Way("with_frameworks", TRAINER, "checkpoint-2", 2),
    "Accelerate": Way("with_frameworks", "Accelerate", "step_2"),
    "DiffusersLora": Way("with_frameworks", "Accelerate", "checkpoint-2"),
    "DeepSpeed": Way("with_frameworks", "DeepSpeed", "global_step2", 2, "."),
    "DeepSpeedAsInLightning": Way("with_frameworks", "Lightning with DeepSpeed", "epoch=0-step=2.ckpt"),
    "Lightning": Way("with_frameworks", "torch.save", "epoch=0-step=2.ckpt"),
    "LightningWithFsdp": Way("with_frameworks", "Lightning with FSDP", "epoch=0-step=2.ckpt"),
    "Orbax": Way("with_orbax", "Orbax", "2", 2),
}
# These have moments with nothing to load: the only save, or the file that names it, is being overwritten.
OVERWRITING = {"DistributedInPlace", "DeepSpeed"}


def _case(name):
    marks = frameworks if WAYS[name].module != "with_torch" else []
    return pytest.param(name, marks=[pytest.mark.long] if name == "Distributed" else marks)


pytestmark = [pytest.mark.timeout(SECONDS), pytest.mark.parametrize("name", list(map(_case, WAYS)))]


@pytest.fixture
def runs(name, train_python, request):
    """One process serves all the chosen tests of a module, since to import a framework takes longest."""
    module, out = WAYS[name].module, workspace.folder("interrupted")
    python = train_python if module == "with_torch" else frameworks_python()
    chosen = (
        item for item in request.session.items if item.path == request.path and not item.get_closest_marker("skip")
    )
    names = sorted({each for item in chosen if WAYS[each := item.callspec.params["name"]].module == module})
    env = {**os.environ, "PYTHONPATH": str(workspace.CHECKOUT), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    command = python, SAVES / "killing.py", module, out, *names
    workspace.once(module, lambda: run_command(*command, env=env, cwd=out, timeout=SECONDS))
    result = json.loads((out / f"{name}.json").read_text())
    assert "error" not in result, result["error"]
    return result["runs"]


def test_the_framework_loads_one_step_from_whatever_we_call_whole(name, runs):
    assert len(runs) > 1, "nothing was killed"
    for run in runs:
        assert all(values in ([1], [2]) for values in run["loaded"].values()), run
        assert run["loaded"] or name in OVERWRITING, run
    assert runs[-1]["loaded"][WAYS[name].source] == [2]


def test_a_save_is_one_checkpoint_and_never_its_fragments(name, runs):
    way = WAYS[name]
    expected = {"source": way.source, "path": way.path or way.source, "layout": way.layout, "step": way.step}
    assert runs[-1]["found"][-1] == {**expected, "is_whole": True}
    sources = {each["source"] for each in runs[-1]["found"]}
    for run in runs:
        assert {each["source"].partition(".orbax-checkpoint-tmp")[0] for each in run["found"]} <= sources, run


@pytest.mark.parametrize("version", ["oldest", "newest"])
def test_every_python_that_a_node_may_have_agrees(runs, version):
    assert judge(node_pythons()[version], *(Path(run["folder"]) for run in runs)) == [run["found"] for run in runs]
