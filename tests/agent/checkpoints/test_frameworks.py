"""Real frameworks, which know nothing of us. Opt in with `tests/testbed/testbed install-frameworks`."""

import os
import re

import psutil
import pytest

from tests.support import bed
from tests.support.waiting import holds_for, wait_until

pytestmark = [
    pytest.mark.optin,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not os.environ.get("ZERNEL_TEST_FRAMEWORKS"), reason="opt-in: set ZERNEL_TEST_FRAMEWORKS=1"),
]

PRELUDE = """
    import os, sys, torch

    folder, resume = sys.argv[1], (sys.argv[2:] or [None])[0]
    rows = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(64)]

    def break_down_at(step):
        if step == 12 and os.environ["ZERNEL_RESTART"] == "0":
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    """

TRAINER = """
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class Fault(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            break_down_at(state.global_step)

    arguments = TrainingArguments(folder, max_steps=20, save_steps=5, logging_steps=2, use_cpu=True, report_to=[])
    Trainer(Model(4, 1), arguments, train_dataset=rows, callbacks=[Fault()]).train(resume_from_checkpoint=resume)
    """

LIGHTNING = """
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, _):
            break_down_at(self.global_step)
            return (self.layer(batch["x"]) - batch["labels"]).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=3, accelerator="cpu")
    trainer.fit(Model(), torch.utils.data.DataLoader(rows, batch_size=8), ckpt_path=resume)
    """


@pytest.fixture
def target(site):
    return site.arguments(python=str(bed.TRAIN_PYTHON.parents[2] / "frameworks/bin/python"))


@pytest.fixture
def train(runner, target, tmp_path):
    def run(source):
        where = {"checkpoint_dir": str(tmp_path / "out"), "args": ["{checkpoint_dir}"], "resume_args": ["{checkpoint}"]}
        return runner.start(PRELUDE + source, launcher="direct", **where, **target).wait(800)

    return run


def test_hugging_face_s_trainer_resumes_and_gives_its_metrics(train, tmp_path):
    task = train(TRAINER)
    assert (task.value["restarts"], task.value["checkpoint"]) == (1, f"{tmp_path}/out/checkpoint-20")
    assert f"Resuming from {tmp_path}/out/checkpoint-10." in task.log
    assert task.value["metrics"].keys() >= {"loss", "grad_norm", "learning_rate", "epoch", "train_loss"}


def test_lightning_resumes(train):
    task = train(LIGHTNING)
    assert task.value["restarts"] == 1
    assert task.value["checkpoint"].endswith("epoch=2-step=24.ckpt")
    assert "version_0/checkpoints/epoch=0-step=8.ckpt." in task.log


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_a_real_launcher_s_exit_code_of_0_does_not_hide_a_rank_that_raised(runner, target, launcher, tmp_path):
    # The launcher is made to exit 0 as soon as the rank has raised, and before the rank has ended.
    hook = """
        import os, sys, threading, time

        def leave():
            while not os.path.exists(os.environ["RAISED"]):
                time.sleep(0.05)
            os._exit(0)

        if "RANK" not in os.environ and "ZERNEL_SOCKET" in os.environ:
            threading.Thread(target=leave, daemon=True).start()
        """
    source = """
        import atexit, os
        if os.environ["RANK"] == "1":
            atexit.register(open, os.environ["RAISED"], "w")
            raise ValueError("no data")
        """
    runner.write("hook/sitecustomize.py", hook)
    env = {"PYTHONPATH": runner.folder / "hook", "RAISED": tmp_path / "raised"}
    diagnosis = runner.run(source, launcher=launcher, procs_per_node=2, env=env, **target).diagnosis
    assert (diagnosis["cause"], diagnosis["rank"]) == ("user_error", 1), diagnosis["message"]


def test_a_real_torchrun_that_fails_after_its_ranks_have_exited_0_costs_no_success(runner, site, target):
    source = """
        import os, sys, time
        print("launched by", os.getppid())
        while os.environ["RANK"] == "1" and not os.path.exists(sys.argv[1]):
            time.sleep(0.05)
        """
    task = runner.start(source, args=[site.gate], nodes=2, **target).wait_for_log("launched by", count=2)
    shim = psutil.Process(int(re.search(r"\[rank 0\] launched by (\d+)", task.log)[1]))
    wait_until(lambda: not shim.children(), "rank 0 to exit")
    holds_for(lambda: "Stopping" not in task.log, "the job runs", 2)
    shim.parent().kill()
    holds_for(lambda: "Stopping" not in task.log, "the job runs", 2)
    site.open_gate()
    assert task.value["state"] == "succeeded"
