"""Which files are a whole checkpoint. PyTorch writes them, and is interrupted as a fault would interrupt it."""

import json
import os
import shutil

import pytest

from airflow_zernel.agent.checkpoints.declarations import declare
from airflow_zernel.agent.checkpoints.directory import CheckpointDir
from tests.support import workspace
from tests.support.commands import run_command

WRITER = """
import torch, torch.distributed.checkpoint as dcp

shared = torch.ones(1000)
state = {"0": "1", "model": {str(n): torch.ones(3) for n in range(300)}, "tied": [shared, shared[1:]], "step": 7}
torch.save(state, "whole.pt")
torch.save(state, "protocol-4.pt", pickle_protocol=4)
torch.save({"step": 7}, "no-tensors.pt")
dcp.save({"weights": shared}, checkpoint_id="distributed")

class Interrupting:
    def __init__(self, writer):
        self.writer = writer
    def write_record(self, name, *rest):
        if name == "data/300":
            raise SystemExit("as from a handler of SIGTERM")
        self.writer.write_record(name, *rest)

save = torch.serialization._save
torch.serialization._save = lambda state, writer, *rest: save(state, Interrupting(writer), *rest)
try:
    torch.save(state, "interrupted.pt")
except SystemExit:
    torch.serialization._save = save
torch.serialization.set_crc32_options(False)
torch.save(state, "no-checksums.pt")
"""


@pytest.fixture(scope="module")
def samples(train_python):
    folder = workspace.folder("checkpoints")
    workspace.once("checkpoints", lambda: run_command(train_python, "-c", WRITER, cwd=folder, timeout=280))
    whole = (folder / "whole.pt").read_bytes()
    made = {file.name: file.read_bytes() for file in folder.glob("*.pt")}
    return {**made, "cut.pt": whole[:-100], "empty.pt": b"", "distributed": folder / "distributed"}


class Folder:
    """Each file is a second newer than the one before."""

    def __init__(self, path, samples):
        self.path, self.directory, self._samples, self._time = path, CheckpointDir(str(path), 0), samples, 10**9

    def put(self, name, content="whole.pt"):
        file = self.path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(self._samples.get(content, content))
        return self.touch(name)

    def touch(self, name):
        self._time += 1
        os.utime(self.path / name, (self._time, self._time))
        return self

    def put_trainer(self, step, until=None):
        state = json.dumps({"global_step": step}).encode()
        files = {"config.json": b"{}", "training_args.bin": "whole.pt", "optimizer.pt": "whole.pt"}
        for name, content in {**files, "rng_state_0.pth": "whole.pt", "trainer_state.json": state}.items():
            if name == until:
                break
            self.put(f"checkpoint-{step}/{name}", content)
        return self

    def put_distributed(self, name):
        shutil.copytree(self._samples["distributed"], self.path / name)
        return self.touch(f"{name}/__0_0.distcp").touch(f"{name}/.metadata")

    @property
    def choice(self):
        whole = (each.path for each in self.directory.checkpoints() if each.is_whole())
        return next((str(path.relative_to(self.path)) for path in whole), None)


@pytest.fixture
def folder(tmp_path, samples):
    return Folder(tmp_path, samples)


@pytest.mark.parametrize("sample", ["whole.pt", "protocol-4.pt", "no-tensors.pt", "no-checksums.pt"])
def test_the_newest_whole_file_is_chosen(folder, sample):
    assert folder.put("step-9.pt").put("step-10.pt", sample).choice == "step-10.pt"


@pytest.mark.parametrize("sample", ["cut.pt", "empty.pt", "interrupted.pt"])
def test_a_half_written_file_never_is(folder, sample):
    assert folder.put("step-9.pt").put("step-10.pt", sample).choice == "step-9.pt"


@pytest.mark.parametrize(
    "name",
    ["lightning_logs/version_0/checkpoints/epoch=1-step=8.ckpt", "checkpoint.pth.tar", "state", "checkpoint-5/a.pt"],
)
def test_files_are_found_under_the_names_that_scripts_give_them(folder, name):
    assert folder.put(name).put("notes.bin", b"x" * 600).put("LICENSE", b"").choice == name


@pytest.mark.parametrize(
    "name", ["last.pt.tmp", "last.tmp.pt", ".last.pt", "training_args.bin", "optimizer.pt", "best.pt"]
)
def test_drafts_parts_and_the_best_weights_do_not_replace_the_last_checkpoint(folder, name):
    assert folder.put("last.pt").put(name).choice == "last.pt"


def test_a_trainer_s_folder_is_whole_once_its_state_and_every_rank_s_files_are(folder):
    assert folder.put_trainer(10).put_trainer(20, until="trainer_state.json").choice == "checkpoint-10"
    assert folder.put("checkpoint-20/trainer_state.json", b'{"global_st').choice == "checkpoint-10"
    assert folder.put_trainer(20).put("checkpoint-20/rng_state_1.pth", "cut.pt").choice == "checkpoint-10"
    assert folder.put("checkpoint-20/rng_state_1.pth").choice == "checkpoint-20"


def test_a_power_cut_that_spared_the_trainer_s_state_but_not_its_weights_is_noticed(folder):
    header = json.dumps({"__metadata__": {}, "w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode()
    weights = len(header).to_bytes(8, "little") + header + bytes(8)
    folder.put_trainer(10).put_trainer(20)
    for damaged in (b"", weights[:20], weights[:-1], bytes(len(weights))):
        assert folder.put("checkpoint-20/model.safetensors", damaged).choice == "checkpoint-10"
    assert folder.put("checkpoint-20/model.safetensors", weights).choice == "checkpoint-20"
    assert folder.put("checkpoint-20/global_step20/mp_rank_00_model_states.pt", "cut.pt").choice == "checkpoint-10"


def test_a_backup_is_whole_or_is_not_there(folder):
    backups, file = folder.put("last.pt").directory.backups, folder.path / "last.pt"
    assert not backups.make(file, may_continue=lambda: False)
    assert not backups.has(file)
    assert backups.make(file, may_continue=lambda: True)
    assert backups.has(file)
    (copy,) = (folder.path / ".zernel/spares").iterdir()
    os.truncate(copy, 1000)
    assert not backups.has(file)


def test_a_distributed_checkpoint_is_whole_once_its_metadata_follows_its_shards(folder):
    assert folder.put_distributed("step-1").put_distributed("step-2").choice == "step-2"
    assert folder.touch("step-2/__0_0.distcp").choice == "step-1"
    (folder.path / "step-1/.metadata").unlink()
    assert folder.choice is None


def test_a_declared_checkpoint_wins_until_it_is_changed_or_deleted(folder):
    for step in (1, 2):
        folder.put(f"{step}/a.npz", b"a").put(f"{step}/b.npz", b"b").directory.declare(
            declare(str(folder.path / str(step)))
        )
    assert folder.put("3/rank-0.pt").put("2/evaluation.txt", b"added later").choice == "2"
    assert folder.put("2/a.npz", b"A").choice == "1"
    shutil.rmtree(folder.path / "1")
    assert folder.choice == "3/rank-0.pt"
