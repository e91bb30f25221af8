"""Where restarts, retries and clears continue from."""

import re

import psutil
import pytest

from tests.agent.checkpoints.scripts import beginnings
from tests.support.sites import SSH, on
from tests.support.tiers import long


def test_a_restart_gives_every_rank_the_newest_whole_checkpoint(start, tmp_path):
    source = """
        if leads and not restart:
            save("1.pt"), save("2.pt"), save("3.pt")
            os.truncate(f"{folder}/3.pt", 100)
            training.report(accuracy=0.5)
            break_down()
        assert os.environ["INIT"] == open("run.yaml").read() == (training.resume_from() or "")
        """
    task = start(source, nodes=2, env={"INIT": "{checkpoint}"}, files={"run.yaml": "{checkpoint}"})
    assert beginnings(task)[-2:] == ["2.pt as told"] * 2
    assert "3.pt, which is only half written" in task.log
    assert "not on a shared disk" not in task.log
    assert re.search(r"Restarting all ranks .*hardware \(rank 0 on localhost\)", task.log)
    value = task.value
    assert (value["restarts"], value["checkpoint"], value["metrics"]) == (1, f"{tmp_path}/ckpt/2.pt", {"accuracy": 0.5})


def test_a_shell_s_variable_is_not_taken_for_the_placeholder(start):
    source = "restart or (save('1.pt'), break_down())"
    log = start(source, resume_args=[], files={"run.sh": "echo ${checkpoint}"}).wait().log
    assert "the script must load it itself" in log
    assert "Resuming from" not in log


@pytest.mark.long
def test_a_declared_checkpoint_that_is_not_there_is_pointed_out(start):
    task = start("save('1.pt'), training.checkpoint(f'{folder}/1.pth')")
    assert task.value["checkpoint"].endswith("/1.pt")
    assert "1.pth, where there is no file" in task.log


@pytest.mark.long
def test_starting_over_is_said_out_loud_and_so_is_an_empty_folder(start):
    task = start("restart or break_down()")
    assert beginnings(task) == ["scratch untold"] * 2
    assert "WARNING: starting over from the beginning: there is no whole checkpoint" in task.log
    assert "left checkpoint_dir" in task.log
    assert task.value["checkpoint"] is None
    assert task.value["seconds"]["lost"] > 0


@pytest.mark.long
@pytest.mark.parametrize(("deleted", "at_least"), [("none", "training"), ("2", "lost"), ("*", "lost")])
def test_work_counts_as_lost_if_the_restart_does_not_continue_from_it(start, deleted, at_least):
    source = f"""
        if not restart:
            save("1.pt"), time.sleep(4), save("2.pt"), training.checkpoint(f"{{folder}}/2.pt")
            list(map(os.unlink, glob.glob(f"{{folder}}/{deleted}.pt")))
            break_down()
        """
    assert start(source).value["seconds"][at_least] >= 3.9


@pytest.mark.long
@pytest.mark.parametrize("kind", ["path", "url"])
def test_unfinished_training_is_continued_and_finished_training_is_not(start, kind):
    source = """
        path = f"{folder}/model.npz"
        if "://" not in path:
            open(path, "w").write("weights")
        training.checkpoint(path)
        assert "FAIL" not in os.environ
        """
    first = start(
        source, env={"FAIL": "1"}, retries=1, **({"checkpoint_dir": "s3://bucket/a"} if kind == "url" else {})
    )
    assert beginnings(first) == ["scratch untold"]
    retry = first.retry()
    assert beginnings(retry) == ["model.npz as told"]
    cleared = retry.clear(env={})
    assert beginnings(cleared) == ["model.npz as told"]
    assert cleared.value["checkpoint"].endswith("/model.npz")
    assert "left checkpoint_dir" not in cleared.log
    again = cleared.clear()
    assert beginnings(again) == ["scratch untold"]
    always = again.clear(resume="always", env={"FAIL": "1"})
    assert beginnings(always) == ["model.npz as told"]
    assert beginnings(always.clear(resume="never")) == ["scratch untold"]


def test_a_job_that_saves_on_sigterm_and_exits_0_is_resumed_and_not_a_success(start, runner, site):
    source = """
        training.stopping()
        print("training")
        while not (restart or training.stopping()):
            time.sleep(0.05)
        if leads and not restart:
            time.sleep(float(os.environ["SAVING"]))
            save("evicted.pt")
        """
    task = start(source, nodes=2, max_restarts=0, env={"SAVING": "2"})
    task.wait_for_log("] training", count=2)
    agent_processes(site)[-1].terminate()
    assert beginnings(task)[-2:] == ["evicted.pt as told"] * 2
    assert task.value["restarts"] == 1
    assert "after preempted" in task.log


def agent_processes(site):
    running = psutil.process_iter(["cmdline"])
    return [
        each for each in running if "run" in (words := each.info["cmdline"] or []) and str(site.state_dir) in words[-1]
    ]


@pytest.mark.long
def test_a_save_on_sigterm_may_take_longer_than_torchrun_would_allow(runner, site, train_python, tmp_path):
    source = """
        import os, signal, sys, time

        def save(*_):
            time.sleep(45)
            open(sys.argv[1], "w").close()
            sys.exit()

        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, save)
            open("armed", "w").close()
            time.sleep(3600)
        while not os.path.exists("armed"):
            time.sleep(0.1)
        raise ValueError
        """
    arguments = {"args": [tmp_path / "saved"], "procs_per_node": 2, "stop_grace": 120}
    assert runner.run(source, **arguments, **site.arguments(python=train_python)).diagnosis["rank"] == 1
    assert (tmp_path / "saved").exists()


@pytest.mark.long
def test_a_checkpoint_dir_that_cannot_be_made_is_a_bad_spec(start, tmp_path):
    diagnosis = start("", setup=f"touch {tmp_path}/file", checkpoint_dir=str(tmp_path / "file/ckpt")).diagnosis
    assert diagnosis["cause"] == "bad_spec"
    assert diagnosis["message"].startswith("checkpoint_dir: cannot write to")


@on(SSH)
@pytest.mark.parametrize(
    ("saves", "told", "resumed"),
    [
        ("save('1.pt'); leads and save('2.pt')", True, ["2.pt as told"] * 2),
        long("save('1.pt', step=os.environ['RANK']); leads and save('2.pt')", True, ["1.pt as told"] * 2),
        long("save('last.pt', step=os.environ['RANK'])", True, ["scratch untold"] * 2),
        long("leads and save('last.pt')", False, ["last.pt untold"] * 2),
        long("save('last.pt', step=os.environ['RANK'])", False, []),
    ],
    ids=[
        "a copy of the newest",
        "a shard of the newest is missing",
        "different steps",
        "a script that looks for itself",
        "and finds different steps",
    ],
)
def test_with_no_shared_disk_ranks_never_resume_from_different_steps(start, site, saves, told, resumed):
    arguments = {"nodes": 2, "checkpoint_dir": f"{site.state_dir}-ckpt", **({} if told else {"resume_args": []})}
    first = start(f"'SAVE' in os.environ and exec({saves!r})", env={"SAVE": "1"}, **arguments).wait()
    assert first.log.index("not on a shared disk") < first.log.index("[rank 0] from")
    task = first.clear(resume="always", env={})
    assert beginnings(task) == resumed
    if not resumed:
        assert "ranks could resume from different steps" in task.diagnosis["message"]


@pytest.mark.long
@on(SSH)
def test_with_no_shared_disk_every_node_ignores_what_finished_training_left(start, site):
    first = start("save('last.pt')", nodes=2, checkpoint_dir=f"{site.state_dir}-ckpt", resume_args=[]).wait()
    assert beginnings(first.clear()) == ["scratch untold"] * 2
