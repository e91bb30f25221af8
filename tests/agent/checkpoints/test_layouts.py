"""Which folders are a checkpoint, and when one is whole.

PyTorch wrote the files. The folders are stand-ins, built in the order in which each framework's source writes them:
transformers 5.27, Accelerate 1.16, DeepSpeed 0.20, Lightning 2.6 and Megatron-LM d98e8a6.
test_interrupted_saves.py has the real frameworks.
"""

import os
import pickle
import shutil
import time

import pytest

from airflow_zernel.agent.checkpoints import layouts, parts, shards
from tests.agent.checkpoints.samples import judge, node_pythons, safetensors, written_by
from tests.agent.checkpoints.saves.judge import search
from tests.support.waiting import wait_until

DCP, TRAINER = "torch.distributed.checkpoint", "Hugging Face Trainer"
DISTRIBUTED = ["__0_0.distcp", "__0_1.distcp", ".metadata"]
TRAINER_FILES = ["config.json", "model.safetensors", "training_args.bin", "optimizer.pt", "scheduler.pt"]
TRAINER_END = ["rng_state_0.pth", "trainer_state.json"]
ACCELERATE_FILES = ["model.safetensors", "optimizer.bin", "scheduler.bin", "random_states_0.pkl"]
ZERO = ["mp_rank_00_model_states.pt", *(f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (1, 0))]
MEGATRON = [f"mp_rank_0{rank}/{name}.pt" for name in ("distrib_optim", "model_optim_rng") for rank in (1, 0)]
TRACKER = "../latest_checkpointed_iteration.txt=20"


def inside(folder, names):
    return [f"{folder}/{name}" for name in names]


FSDP = [*inside("pytorch_model_fsdp_0", DISTRIBUTED), *inside("optimizer_0", DISTRIBUTED)]


class Folder:
    """Each file is a second newer than the one before. A name may end with `=` and the file's text."""

    def __init__(self, path, samples):
        self.path, self.samples, self._time = path, samples, 10**9

    def put(self, save, *names, content=None):
        for name, _, text in (each.partition("=") for each in names):
            file = self.path / os.path.normpath(f"{save}/{name}")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes((text.encode() or self._content(file)) if content is None else content)
            self._time += 1
            os.utime(file, (self._time, self._time))
        return self

    def cut(self, save, name):
        whole = name.partition("=")[2].encode() or self._content(self.path / name)
        return self.put(save, name, content=whole[: len(whole) // 2])

    def train(self):
        self._time += 60
        return self

    def _content(self, file):
        if file.name in DISTRIBUTED:
            return (self.samples / "distributed" / file.name).read_bytes()
        others = {".json": b'{"global_step": 20}', ".safetensors": safetensors(), ".md": b"# A model"}
        return others.get(file.suffix) or (self.samples / "small.pt").read_bytes()

    @property
    def found(self):
        return {str(each.source.relative_to(self.path)): each.is_whole() for each in search(self.path)}


@pytest.fixture
def folder(tmp_path, train_python):
    return Folder(tmp_path, written_by(train_python, "torch_samples.py"))


# The save, its files in order, its layout, its step, and whether the framework wants the folder above.
SAVES = {
    "trainer": ("checkpoint-20", [*TRAINER_FILES, *TRAINER_END], TRAINER, 20, False),
    "trainer, another rank first": (
        "checkpoint-20",
        ["rng_state_1.pth", *TRAINER_FILES, *TRAINER_END],
        TRAINER,
        20,
        False,
    ),
    "trainer with peft": ("checkpoint-20", ["adapter_model.bin", "optimizer.pt", *TRAINER_END], TRAINER, 20, False),
    "trainer with sharded fsdp": ("checkpoint-20", [*FSDP, "scheduler.pt", *TRAINER_END], TRAINER, 20, False),
    "trainer with full fsdp": (
        "checkpoint-20",
        [*TRAINER_FILES[:3], "pytorch_model_fsdp.bin", "optimizer.bin", "scheduler.pt", *TRAINER_END],
        TRAINER,
        20,
        False,
    ),
    "trainer with deepspeed": (
        "checkpoint-20",
        [*TRAINER_FILES[:3], *inside("global_step20", ZERO), "latest=global_step20", *TRAINER_END],
        TRAINER,
        20,
        False,
    ),
    "accelerate, another rank first": (
        "epoch_3",
        ["random_states_1.pkl", *ACCELERATE_FILES],
        "Accelerate",
        None,
        False,
    ),
    "accelerate with fsdp": ("step_20", [*FSDP, "random_states_0.pkl"], "Accelerate", None, False),
    "accelerate with deepspeed": (
        "step_20",
        [*inside("pytorch_model", ZERO), "latest=pytorch_model", "random_states_0.pkl"],
        "Accelerate",
        None,
        False,
    ),
    "diffusers": (
        "checkpoint-20",
        ["unet/diffusion_pytorch_model.bin", *ACCELERATE_FILES[1:]],
        "Accelerate",
        None,
        False,
    ),
    "diffusers with lora": (
        "checkpoint-20",
        ["pytorch_lora_weights.bin", *ACCELERATE_FILES[1:]],
        "Accelerate",
        None,
        False,
    ),
    "distributed": ("checkpoint-20", DISTRIBUTED, DCP, None, False),
    "deepspeed": ("global_step20", [*ZERO, "../latest=global_step20"], "DeepSpeed", 20, True),
    "deepspeed with a pipeline": (
        "epoch-3",
        ["layer_01-model_states.pt", "layer_02-model_00-model_states.pt", *ZERO, "../latest=epoch-3"],
        "DeepSpeed",
        None,
        True,
    ),
    "lightning with deepspeed": (
        "last.ckpt",
        [*inside("checkpoint", ZERO), "latest=checkpoint"],
        "Lightning with DeepSpeed",
        None,
        False,
    ),
    "lightning with fsdp": ("epoch=1-step=20.ckpt", [*DISTRIBUTED, "meta.pt"], "Lightning with FSDP", None, False),
    "megatron": ("iter_0000020", [*MEGATRON, TRACKER], "Megatron", 20, True),
    "megatron, distributed": (
        "iter_0000020",
        ["common.pt", *DISTRIBUTED, "metadata.json", TRACKER],
        "Megatron",
        20,
        True,
    ),
    "megatron, a release": ("release", [*MEGATRON, TRACKER.replace("20", "release")], "Megatron", None, True),
    "orbax": ("20", ['_CHECKPOINT_METADATA={"commit_timestamp_nsecs": 1}'], "Orbax", 20, False),
}
each_save = pytest.mark.parametrize("kind", SAVES)


@each_save
def test_a_save_is_one_checkpoint_from_its_first_file_and_whole_with_its_last(folder, kind):
    save, names, layout, step, wants_parent = SAVES[kind]
    times = []
    for name in names:
        assert folder.cut(save, name).found == {save: False}, name
        assert folder.put(save, name).found == {save: name == names[-1]}, name
        times.append(layouts.recognise(folder.path / save).written)
    checkpoint = layouts.recognise(folder.path / save)
    assert (checkpoint.layout, checkpoint.step, checkpoint.is_file) == (layout, step, False)
    assert checkpoint.path == (folder.path if wants_parent else folder.path / save)
    assert checkpoint.written == folder._time * 10**9 not in times[:-1]


@each_save
def test_a_power_cut_that_spared_the_last_file_but_not_an_earlier_one_is_noticed(folder, kind):
    save, names, *_ = SAVES[kind]
    for name in (name for name in names if parts.PART.fullmatch(os.path.basename(name))):
        folder.put(save, *names)
        os.truncate(file := folder.path / save / name, file.stat().st_size - 1)
        os.utime(file, (10**9, 10**9))
        assert folder.found == {save: False}, name
    assert folder.put(save, *names).found == {save: True}


@each_save
@pytest.mark.parametrize("order", [sorted, reversed])
def test_a_copy_is_whole_in_whatever_order_it_was_made(folder, kind, order):
    save, names, *_ = SAVES[kind]
    assert folder.put(save, *order(names)).found == {save: True}


@each_save
def test_what_a_script_adds_much_later_does_not_spoil_a_save(folder, kind):
    save, names, *_ = SAVES[kind]
    added = "predictions.pt", "merged/model.safetensors", "log.json={}\n{"
    assert folder.put(save, *names).train().put(save, *added).found == {save: True}


@pytest.mark.parametrize("kind", ["trainer with deepspeed", "lightning with deepspeed", "deepspeed"])
def test_nor_do_the_weights_that_zero_to_fp32_puts_there(folder, kind):
    save, names, *_ = SAVES[kind]
    assert folder.put(save, *names).train().put(save, "pytorch_model.bin").found == {save: True}


@pytest.mark.parametrize(
    ("kind", "overwritten"),
    [
        ("trainer", TRAINER_FILES[:2]),
        ("accelerate, another rank first", ACCELERATE_FILES[:2]),
        ("distributed", DISTRIBUTED[1:2]),
        ("deepspeed", ZERO[:1]),
        ("lightning with fsdp", DISTRIBUTED),
        ("megatron", MEGATRON[:1]),
    ],
)
def test_a_save_that_a_later_one_has_half_overwritten_is_not_whole(folder, kind, overwritten):
    save, names, *_ = SAVES[kind]
    before = layouts.recognise(folder.put(save, *names).path / save).written
    assert folder.train().put(save, *overwritten).found == {save: False}
    assert layouts.recognise(folder.path / save).written > before
    assert folder.put(save, *names).found == {save: True}


def test_a_shard_that_is_overwritten_with_no_pause_differs_from_one_that_is_copied_last(folder):
    save, late = folder.path / "last", "__0_1.distcp"

    def copy(name):
        """The clock of a file system may tick only every few milliseconds."""
        newest = max((file.stat().st_mtime_ns for file in save.iterdir()), default=0)
        wait_until(lambda: time.time_ns() > newest + 20_000_000, "the clock to move")
        shutil.copyfile(folder.samples / "distributed" / name, save / name)

    save.mkdir()
    for name in ("__0_0.distcp", ".metadata", late):
        copy(name)
    assert folder.found == {"last": True}
    assert parts.birth_of(save / late), "this file system does not record when a file was created"
    (save / ".metadata").unlink()
    copy(".metadata")
    copy(late)
    assert folder.found == {"last": False}


@pytest.mark.parametrize("version", ["oldest", "newest"])
def test_equal_items_in_a_shard_and_metadata_that_was_copied_first_are_whole_on_every_python(folder, version):
    folder.put("saved", *DISTRIBUTED).put("copied", ".metadata").train().put("copied", *DISTRIBUTED[:2])
    (found,) = judge(node_pythons()[version], folder.path)
    assert [(each["source"], each["is_whole"]) for each in found] == [("copied", True), ("saved", True)]


def test_a_shard_that_is_missing_or_ends_after_an_earlier_item_is_noticed(folder):
    shard = folder.put("last", *DISTRIBUTED).path / "last/__0_1.distcp"
    content = shard.read_bytes()
    for damaged in (content[: len(content) // 3], bytes(len(content))):
        assert folder.put("last", shard.name, content=damaged).put("last", ".metadata").found == {"last": False}
    shard.unlink()
    assert folder.found == {"last": False}


def test_metadata_beyond_the_limit_is_judged_by_its_end(folder, monkeypatch):
    monkeypatch.setattr(shards, "MAX_METADATA_BYTES", 10)
    assert folder.put("last", *DISTRIBUTED).found == {"last": True}
    assert folder.put("last", ".metadata", content=b"\x80\4" + bytes(99)).found == {"last": False}


def test_no_code_in_the_metadata_is_run(folder):
    class Making:
        def __reduce__(self):
            return os.mkdir, (str(folder.path / "made"),)

    folder.put("last", *DISTRIBUTED[:2]).put("last", ".metadata", content=pickle.dumps(Making()))
    assert folder.found == {"last": False}
    assert not (folder.path / "made").exists()


@pytest.mark.parametrize(
    ("save", "keys", "last"),
    [("last.ckpt", "keys-of-lightning", ["meta.pt"]), ("iter_0000020", "keys-of-megatron", ["metadata.json", TRACKER])],
)
def test_a_first_save_with_only_its_shards_is_not_taken_for_a_plain_distributed_one(folder, save, keys, last):
    shutil.copytree(folder.samples / keys, folder.path / save)
    assert folder.found == {save: False}
    for file in (folder.path / save).iterdir():
        os.utime(file, (10**9, 10**9))
    assert folder.put(save, *last).found == {save: True}


@pytest.mark.parametrize("save", ["last.ckpt", "iter_0000020"])
def test_a_plain_distributed_checkpoint_may_have_such_a_name(folder, save):
    assert folder.put(save, *DISTRIBUTED).found == {save: True}
    assert layouts.recognise(folder.path / save).path == folder.path / save


def test_only_the_save_that_the_pointer_names_is_whole(folder):
    folder.put("iter_0000010", *MEGATRON).put("iter_0000020", *MEGATRON, TRACKER).put("iter_0000030", *DISTRIBUTED)
    assert folder.found == {"iter_0000010": False, "iter_0000020": True, "iter_0000030": False}


def test_the_trainer_s_state_alone_is_whole(folder):
    assert folder.put("checkpoint-500", "trainer_state.json").found == {"checkpoint-500": True}


def test_another_rank_s_random_state_may_be_missing_but_not_cut(folder):
    assert folder.put("checkpoint-20", *TRAINER_FILES, *TRAINER_END).found == {"checkpoint-20": True}
    assert folder.cut("checkpoint-20", "rng_state_1.pth").found == {"checkpoint-20": False}
    assert folder.put("checkpoint-20", "rng_state_1.pth").found == {"checkpoint-20": True}


def test_a_rank_that_saves_long_after_rank_0_does_not_spoil_the_save(folder):
    folder.put("step_20", *ACCELERATE_FILES).put("checkpoint-20", *TRAINER_FILES, *TRAINER_END).train()
    folder.put("step_20", "random_states_1.pkl").put("checkpoint-20", "rng_state_1.pth")
    assert folder.found == {"step_20": True, "checkpoint-20": True}


@pytest.mark.parametrize("name", ACCELERATE_FILES)
def test_a_file_that_a_power_cut_left_full_of_zeros_is_noticed(folder, name):
    assert folder.put("step_20", *ACCELERATE_FILES).put("step_20", name, content=bytes(999)).found == {"step_20": False}


def test_a_folder_of_accelerate_with_the_trainer_s_name_is_whole(folder):
    names = "optimizer.bin", "scheduler.bin", "random_states_0.pkl", "model.safetensors"
    assert folder.put("checkpoint-10", *names).found == {"checkpoint-10": True}


def test_a_save_of_accelerate_needs_as_many_registered_objects_as_the_one_before(folder):
    folder.put("step_9", *ACCELERATE_FILES, "custom_checkpoint_0.pkl").put("step_10", *ACCELERATE_FILES)
    assert folder.found == {"step_9": True, "step_10": False}
    assert folder.put("step_10", "custom_checkpoint_0.pkl").found == {"step_9": True, "step_10": True}


@pytest.mark.parametrize(
    "final",
    [
        [*TRAINER_FILES[:3], "trainer_state.json"],
        ["pytorch_model_fsdp.bin", "training_args.bin"],
        ["pytorch_lora_weights.safetensors"],
        ACCELERATE_FILES,
    ],
)
def test_a_folder_that_holds_checkpoints_beside_a_final_model_is_not_one(folder, final):
    folder.put("checkpoint-20", *TRAINER_FILES, *TRAINER_END).put(".", *final)
    assert layouts.recognise(folder.path) is None


def test_the_trainer_s_final_model_under_zero_3_is_no_checkpoint_of_deepspeed(folder):
    folder.put(".", "training_args.bin").put("global_step20", *ZERO, "../latest=global_step20")
    assert layouts.recognise(folder.path / "global_step20") is None


@pytest.mark.parametrize(
    "names",
    [
        ["lightning_logs/version_0/checkpoints/last.ckpt"],
        ["checkpoint.pth.tar", "state"],
        ["checkpoint-5/a.pt", "checkpoint-5/optimizer.pt", "checkpoint-5/rng_state.pth", "checkpoint-5/config.json"],
        ["checkpoint-5/generator/a.pt"],
        ["step-5/model.bin", "step-5/optimizer.bin"],
        ["iter_0000005/model.pt"],
    ],
)
def test_a_script_s_own_files_are_found_under_any_name(folder, names):
    folder.put(".", *names).put(".", "notes.bin", content=b"x" * 600).put(".", "LICENSE", content=b"")
    assert folder.found == {name: True for name in names if not name.endswith(".json")}
    assert all(each.is_file and each.step is None for each in search(folder.path))


@pytest.mark.parametrize("sample", ["interrupted.pt", None])
def test_a_file_that_is_empty_or_interrupted_is_found_and_not_whole(folder, sample):
    content = (folder.samples / sample).read_bytes() if sample else b""
    assert folder.put(".", "step-10.pt", content=content).found == {"step-10.pt": False}
