"""Which of the files in a folder is the checkpoint. PyTorch writes them."""

import json
import os
import shutil

import pytest

from airflow_zernel.agent.checkpoints import search, series
from airflow_zernel.agent.checkpoints.candidates import Ambiguous, find_whole
from airflow_zernel.agent.checkpoints.declarations import declare
from airflow_zernel.agent.checkpoints.directory import CheckpointDir
from airflow_zernel.agent.plan import Plan
from tests.support import workspace
from tests.support.commands import run_command

WRITER = """
import torch

model = torch.nn.Sequential(torch.nn.Linear(2, 2))
optimizer = torch.optim.Adam(model.parameters()).state_dict()
torch.save({"model": model.state_dict(), "optimizer": optimizer, "step": 4}, "full")
torch.save({"state_dict": {}, "optimizer_states": [optimizer], "pytorch-lightning_version": "2"}, "lightning")
torch.save(model.state_dict(), "weights")
torch.save(optimizer, "optimizer")
torch.save({"ids": torch.ones(3), "y": torch.ones(3)}, "tensors")
torch.save(None, "blank")
"""


@pytest.fixture(scope="module")
def samples(train_python):
    folder = workspace.folder("saves")
    workspace.once("saves", lambda: run_command(train_python, "-c", WRITER, cwd=folder, timeout=280))
    made = {file.name: file.read_bytes() for file in folder.iterdir()}
    return {**made, "cut": made["full"][:-100], "raw": b"\1" * 600}


class Folder:
    """Each file is a second newer than the one before."""

    def __init__(self, path, samples):
        self.path, self.said, self._samples, self._time = path, [], samples, 10**9

    def put(self, *files):
        """Each is `name`, or `name:sample`."""
        for name, _, sample in (each.partition(":") for each in files):
            (file := self.path / name).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self._samples[sample or "full"])
            self._time += 1
            os.utime(file, (self._time, self._time))
        return self

    def directory(self, plan=None):
        return CheckpointDir(str(self.path), plan or Plan(job="job"), 0)

    def find(self, **plan):
        plan = Plan(job="job", **plan)
        directory = self.directory(plan)
        directory.came_with_setup = lambda path: False
        return next(iter(find_whole(directory, plan, 1, self.said.append)), None)

    def choice(self, **plan):
        return (found := self.find(**plan)) and str(found.path.relative_to(self.path))


@pytest.fixture
def folder(tmp_path, samples):
    return Folder(tmp_path / "out", samples)


# The files in the order of their writing. The one with a star is the right choice.
CLEAR = {
    "a series": "step-9.pt *step-10.pt",
    "a half-written end": "*step-9.pt step-10.pt:cut",
    "nanoGPT": "*ckpt.pt",
    "no suffix": "notes.bin:raw *state",
    "timm": "r/checkpoint-0.pth.tar r/checkpoint-1.pth.tar *r/last.pth.tar r/model_best.pth.tar r/tmp.pth.tar",
    "Lightning": "l/version_9/checkpoints/epoch=0-step=8.ckpt:lightning *l/version_10/checkpoints/epoch=1-step=16.ckpt",
    "Lightning, with names": "a-epoch=01-val_loss=0.31.ckpt:lightning last.ckpt:lightning *b-step=90.ckpt:lightning",
    "a logger's ids": "p/abcdefgh/checkpoints/epoch=0.ckpt *p/zyxwvuts/checkpoints/epoch=1.ckpt",
    "dated folders": "20300101-1200-vit/last.pt *20300102-0900-vit/last.pt",
    "figures in the name": "epoch3_val_acc0.91.pt *epoch4_val_acc0.89.pt",
    "steps within epochs": "epoch1_step900.pt *epoch2_step100.pt",
    "slots that take turns": "ckpt_1.pt *ckpt_0.pt",
    "an alias": "resnet50_100.pt last.pt *resnet50_200.pt",
    "predictions": "*checkpoint-4.pt val_predictions.pt:tensors",
    "predictions, by name alone": "*checkpoint-4.pt:blank val_predictions.pt:blank",
    "predictions of each step": "*net_4.pt:weights predictions/step_4.pt:tensors logits_4.pt:tensors",
    "tensors under any name": "*resnet.pt:weights holdout.pt:tensors",
    "averaged weights": "*ckpt_4.pt ema_4.pt:weights",
    "exported weights": "*ckpt_4.pt model.pt:weights",
    "a frozen teacher": "*student.pt teacher.pt:weights",
    "parts and drafts": "*last.pt last.pt.tmp .last.pt training_args.bin optim.pt:optimizer rng_state_1.pth:tensors",
    "the best": "*last.pt best.pt best/model.pt",
    "only the best": "*best.pt",
    "an optimizer beside it": "model_1.pt:weights opt_1.pt:optimizer *model_2.pt:weights opt_2.pt:optimizer",
    "an optimizer that is missing": "*model_1.pt:weights opt_1.pt:optimizer model_2.pt:weights",
    "an optimizer that is cut": "*step_1/model.pt step_1/optimizer.pt step_2/model.pt step_2/optimizer.pt:cut",
    "copied in by name": "*ckpt-1000.pt ckpt-500.pt",
    "copied in, in folders": "*step_1000/model.pt step_500/model.pt",
    "copied in, by epoch": "*epoch=10-step=88.ckpt epoch=9-step=80.ckpt",
}


@pytest.mark.parametrize("files", CLEAR.values(), ids=CLEAR)
def test_the_training_s_own_series_is_chosen(folder, files):
    (right,) = (each[1:].partition(":")[0] for each in files.split() if each[0] == "*")
    assert folder.put(*files.replace("*", "").split()).choice(nodes=2) == right


@pytest.mark.parametrize(
    "files",
    [
        "generator_4.pt discriminator_4.pt",
        "G_4.pth D_4.pth:cut",
        "actor.pt:weights critic.pt:weights",
        "generator/last.pt discriminator/last.pt",
        "model_000004.pt:weights optim_000004_rank1.pt:optimizer",
        "checkpoint-4.pt:weights probe.pt",
    ],
)
def test_of_two_different_things_neither_is(folder, files):
    with pytest.raises(Ambiguous, match="checkpoint_pattern") as raised:
        folder.put(*files.split()).choice(nodes=2)
    assert all(each.partition(":")[0] in str(raised.value) for each in files.split())


@pytest.mark.parametrize(
    "files",
    [
        "val_predictions.pt:tensors",
        "val.pt:tensors",
        "last/shard0.pt",
        "ckpt_4_rank0.pt ckpt_4_rank1.pt",
        "step_4/rank_0/model.pt",
        "optimizer.pt:optimizer",
        "model_10.ubj:raw",
    ],
)
def test_what_is_no_checkpoint_or_only_a_part_of_one_never_is(folder, files):
    assert folder.put(*files.split()).choice(nodes=2) is None


def test_the_only_rank_s_file_is_the_whole_checkpoint(folder):
    assert folder.put("ckpt_4_rank0.pt").choice() == "ckpt_4_rank0.pt"


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("model_000004.pt", 4),
        ("epoch=1-step=8.ckpt", 8),
        ("iter_70/model.pt", 70),
        ("gpt2.pt", None),
        ("last.pt", None),
    ],
)
def test_the_step_is_read_from_the_name(folder, name, step):
    assert series.step_of(folder.put(name).find(), folder.path) == step


def test_a_trainer_s_folders_that_were_copied_in_go_by_their_step(folder):
    for step in (1000, 500):
        (folder.path / f"checkpoint-{step}").mkdir(parents=True)
        (state := folder.path / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps({"global_step": step}))
        os.utime(state, (10**9 - step, 10**9 - step))
    assert folder.choice() == "checkpoint-1000"


def test_many_other_files_hide_nothing_and_a_search_that_gives_up_says_so(folder, monkeypatch):
    folder.put("samples/first.png:raw", "step-100.pt", "epochs/9/step-900.pt")
    for number in range(50_001):
        os.link(folder.path / "samples/first.png", folder.path / f"samples/{number}.png")
    assert (folder.choice(), folder.said) == ("epochs/9/step-900.pt", [])

    monkeypatch.setattr(search, "MAX_ENTRIES", 1000)
    assert folder.choice() == "step-100.pt"
    assert "the search gave up" in folder.said[0]
    shutil.rmtree(folder.path)


def test_a_declared_checkpoint_wins_until_it_is_changed_and_no_part_of_it_is_ever_taken(folder):
    for step in (1, 2):
        folder.put(f"{step}/a.pt", f"{step}/b.npz:raw").directory().declared.add(declare(str(folder.path / str(step))))
    assert folder.put("3/a.pt", "2/evaluation.txt:raw").choice() == "2"
    assert folder.put("2/a.pt:weights").choice() == "1"
    shutil.rmtree(folder.path / "1")
    assert folder.choice() is None


def test_a_save_that_was_not_declared_yet_counts_if_the_declared_ones_are_gone(folder):
    folder.put("ckpt-1.pt").directory().declared.add(declare(str(folder.path / "ckpt-1.pt")))
    assert folder.put("ckpt-2.pt", "other.pt").choice() == "ckpt-1.pt"
    (folder.path / "ckpt-1.pt").unlink()
    assert folder.choice() == "ckpt-2.pt"


def test_a_pattern_decides_between_two_things_and_takes_any_name_as_text(folder):
    folder.put("gen (a+b)[1]_4.pt", "gen (a+b)[1]_12.pt", "gen (a+b)[1]_13.pt.tmp", "discriminator_20.pt")
    assert folder.choice(checkpoint_pattern=["gen (a+b)[1]_{step}.*"]) == "gen (a+b)[1]_12.pt"


def test_a_set_is_whole_only_with_every_item_of_every_rank(folder):
    plan = {"checkpoint_pattern": ["d/model_{step}.pt", "d/optim_{step}_rank{rank}.pt", "vocab.txt"], "nodes": 2}
    folder.put("d/model_004.pt", "d/optim_004_rank0.pt", "d/optim_004_rank1.pt")
    assert folder.choice(**plan) is None
    folder.put("vocab.txt:raw", "d/optim_008_rank0.pt")
    for file in ("d/model_008.pt", "d/optim_008_rank1.pt:cut", "d/optim_008_rank1.pt"):
        assert folder.choice(**plan) == "d/model_004.pt"
        folder.put(file)
    assert (folder.choice(**plan), folder.find(**plan).step) == ("d/model_008.pt", 8)


@pytest.mark.parametrize(("pattern", "name"), [("model_{step}.ubj", "model_{}.ubj:raw"), ("s{step}", "s{}/a.pt")])
def test_what_cannot_show_that_it_is_whole_needs_a_later_one(folder, pattern, name):
    assert folder.put(name.format(10)).choice(checkpoint_pattern=[pattern]) is None
    assert "its save was not seen to finish" in folder.said[0]
    assert folder.put(name.format(20)).choice(checkpoint_pattern=[pattern]) == pattern.format(step=10)
