"""When the agents restart the ranks themselves, when the job moves instead, and what the books say."""

import re
from pathlib import Path

import pytest

from airflow_zernel import ZernelJobSensor
from tests.agent.checkpoints.scripts import beginnings
from tests.support.sites import JOB, LOCAL, SSH, on
from tests.support.tiers import long


def generations(task):
    return len(re.findall(r"^Starting \S+-\d+( on .*)?\.$", task.wait().log, re.MULTILINE))


def folder_of(task):
    return Path(task.operator.checkpoint_dir)


@on(LOCAL, SSH, JOB, long("PyTorchJob"))
def test_three_faults_cost_one_setup_and_no_new_place(train):
    source = """
        print("start", restart, os.environ["FROM_SETUP"], "parent", os.getppid())
        if restart < 3:
            training.report(step=10 * restart + 10, **{f"seen_in_{restart}": 1})
            leads and (save(f"step-{restart + 1}.pt", restart + 1), hiccup())
            go_on()
        training.result(restart=restart)
        """
    task = train(source, nodes=2, setup="echo setting up; export FROM_SETUP=kept", stop_grace=5)

    assert (task.value["restarts"], task.value["result"], task.value["step"]) == (3, {"restart": 3}, 30)
    assert task.value["metrics"] == {"seen_in_0": 1, "seen_in_1": 1, "seen_in_2": 1}
    assert (generations(task), task.log.count("] setting up")) == (1, 2)
    starts = re.findall(r"\[rank 0\] start (\d) (\w+)", task.log)
    assert starts == [(str(restart), "kept") for restart in range(4)]
    assert re.findall(r"\[rank 0\] from (\S+)", task.log) == ["scratch", "step-1.pt", "step-2.pt", "step-3.pt"]
    assert "[rank 1] from step-3.pt as told" in task.log
    assert "Restarting all ranks (restart 3), after port_in_use (rank 0 on node 0)" in task.log
    assert "Free the port" not in task.log  # That advice is for a job that has failed.
    assert re.search(r"has restarted in place \(restart 3: port_in_use on \S+\)", task.log)


@pytest.mark.long
def test_the_seconds_are_split_at_each_start_s_last_save(train):
    source = """
        time.sleep(1)
        save(f"step-{restart}.pt", restart)
        training.checkpoint(f"{folder}/step-{restart}.pt")
        restart or (time.sleep(2), hiccup())
        """
    seconds = train(source).value["seconds"]
    assert seconds["training"] >= 2
    assert seconds["lost"] >= 2


def test_one_budget_serves_restarts_in_place_and_moves(train):
    source = """
        save(f"step-{restart}.pt", restart)
        break_down() if restart == 1 else hiccup()
        """
    task = train(source, max_restarts=3)
    assert "max_restarts (3) is used up" in task.diagnosis["message"]
    assert beginnings(task) == ["scratch untold", *(f"step-{n}.pt as told" for n in range(3))]
    assert generations(task) == 2


def test_a_restart_in_place_that_brings_no_progress_is_followed_by_a_move(train):
    task = train("restart < 2 and hiccup()", setup="echo setting up")
    assert (task.value["restarts"], generations(task), task.log.count("] setting up")) == (2, 2, 2)
    assert "The last restart in place has brought no progress" in task.log


@pytest.mark.long
def test_five_restarts_without_progress_end_the_try_wherever_they_were_made(train):
    task = train("hiccup()", max_restarts=100)
    assert "5 restarts in a row have brought no progress" in task.diagnosis["message"]
    assert (len(beginnings(task)), generations(task)) == (6, 3)


@pytest.mark.parametrize(
    ("fault", "cause", "arguments"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "unknown", {}),
        long("go_on()", "stalled", {"stall_timeout": 3}),
        long("raise KeyError('label')", "user_error", {}),
        long(
            "[training.report(step=n, loss=float('nan')) for n in range(3)]; go_on()", "diverged", {"stop_on_nan": True}
        ),
    ],
    ids=["unknown", "stalled", "user_error", "diverged"],
)
def test_other_causes_restart_only_if_they_are_asked_to(train, fault, cause, arguments):
    source = f"if not restart:\n    leads or go_on()\n    {fault}"
    plain, asked = (train(source, nodes=2, **arguments, **more).wait() for more in ({}, {"restart_on": [cause]}))
    assert (plain.diagnosis["cause"], "Restarting" in plain.log) == (cause, False)
    assert (asked.value["restarts"], generations(asked)) == (1, 1)
    assert f"(restart 1), after {cause}" in asked.log


@pytest.mark.long
def test_a_script_s_error_after_a_restart_is_not_taken_for_the_first_fault(train):
    task = train("raise KeyError('label') if restart else hiccup()")
    assert (task.diagnosis["cause"], len(beginnings(task))) == ("user_error", 2)
    assert "Address" not in task.diagnosis["message"]


def test_a_script_s_error_behind_an_echo_restarts_nothing(train):
    source = """
        meet("begin")
        if rank:
            raise RuntimeError("Connection reset by peer")
        time.sleep(1)
        raise KeyError("label")
        """
    task = train(source, nodes=2)
    assert (task.diagnosis["cause"], task.diagnosis["rank"], "Restarting" in task.log) == ("user_error", 0, False)


@pytest.mark.parametrize("make", ["os.mkdir('out')", "os.system('mkdir out') and sys.exit(1)"])
def test_a_script_that_needs_a_new_working_directory_gets_one_for_free(train, make):
    task = train(f"{make}\nrestart or hiccup()", max_restarts=1)
    assert (task.value["restarts"], generations(task)) == (2, 2)
    assert "The working directory still had the files of the start before" in task.log


@pytest.mark.long
def test_a_file_that_exists_in_a_new_working_directory_too_is_the_script_s_error(train):
    task = train("os.mkdir(folder) if restart else hiccup()")
    assert (task.diagnosis["cause"], len(beginnings(task))) == ("user_error", 3)


def test_no_retry_on_forbids_it(train):
    task = train("hiccup()", no_retry_on=["port_in_use"])
    assert (task.diagnosis["cause"], len(beginnings(task))) == ("port_in_use", 1)


def test_a_site_s_signatures_count_on_the_nodes_and_one_that_backtracks_is_skipped(train, runner, monkeypatch):
    runner.write("own.yaml", "- {cause: hardware, patterns: ['(x+x+)+y']}\n- {cause: network, patterns: [evicted]}")
    monkeypatch.setenv("AIRFLOW__ZERNEL__SIGNATURES_FILE", str(runner.folder / "own.yaml"))
    task = train("restart or sys.exit('lustre has evicted ' + 'x' * 100)")
    assert (task.value["restarts"], generations(task)) == (1, 1)


@pytest.mark.long
@on(SSH)
def test_a_rank_that_did_not_arrive_has_its_host_replaced(train, site, hosts):
    source = """
        if not restart:
            rank and go_on()
            time.sleep(2)
            raise RuntimeError("Timed out waiting 2000ms for recv operation to complete")
        """
    task = train(source, nodes=2, target=site.target(hosts=hosts.names[:3]))
    assert (task.value["restarts"], generations(task)) == (1, 2)
    assert hosts.names[1] not in task.value["hosts"]


def test_nothing_of_the_last_start_is_left_but_what_setup_started(train, tmp_path):
    source = f"""
        import subprocess
        is_alive = lambda name: os.path.exists("/proc/" + open(f"{tmp_path}/{{name}}").read().strip())
        if restart:
            print("alive:", is_alive("daemon"), is_alive("child"))
        else:
            subprocess.Popen(["sh", "-c", "trap '' TERM; echo $$ >{tmp_path}/child; sleep 600"], start_new_session=True)
            until(lambda: os.path.exists("{tmp_path}/child"))
            training.result(stale=True)
            hiccup()
        """
    task = train(source, setup=f"sleep 600 & echo $! >{tmp_path}/daemon", stop_grace=1)
    assert (task.value["restarts"], task.value["result"]) == (1, None)
    assert "alive: True False" in task.log


@pytest.mark.parametrize("setup", [None, "umask 027; trap 'echo trapped' EXIT"])
def test_a_killed_shim_gets_a_new_launcher_from_the_same_shell(train, setup):
    source = """
        print("umask", oct(os.umask(0)))
        restart or (os.kill(os.getppid(), signal.SIGKILL), go_on())
        """
    task = train(source, setup=setup, restart_on=["unknown"])
    assert (task.value["restarts"], generations(task)) == (1, 1)
    assert (task.log.count("[rank 0] umask 0o27"), task.log.count("] trapped")) == ((2, 1) if setup else (0, 0))


def test_a_start_that_has_no_checkpoint_any_more_is_not_told_of_the_last_one(train):
    source = """
        print("told", os.environ["FROM"], open("from.txt").read(), "end")
        training.report(step=restart)
        restart == 0 and save("step-1.pt", 1)
        restart == 1 and os.remove(training.resume_from())
        restart < 2 and hiccup()
        """
    task = train(source, env={"FROM": "{checkpoint}"}, files={"from.txt": "{checkpoint}"})
    path = folder_of(task.wait()) / "step-1.pt"
    assert re.findall("told (.*) end", task.log) == [" ", f"{path} {path}", " "]
    assert (beginnings(task)[-1], generations(task)) == ("scratch untold", 1)


@on(LOCAL, long("Job"))
def test_a_stop_that_arrives_while_the_ranks_stop_for_a_restart_wins(train):
    source = """
        training.stopping()
        leads and (time.sleep(1), hiccup())
        until(training.stopping)
        print("saving slowly")
        go_on()
        """
    task = train(source, nodes=2, stop_grace=10).wait_for_log("saving slowly").mark("failed").wait()
    assert "has ended: cancelled" in task.log
    assert "Restarting" not in task.log


@pytest.mark.long
def test_run_timeout_covers_all_starts(train):
    source = """
        save(f"step-{restart}.pt", restart)
        time.sleep(1)
        hiccup()
        """
    task = train(source, max_restarts=100, run_timeout=4)
    assert task.diagnosis["cause"] == "timeout"
    assert len(beginnings(task)) <= 5


@on(LOCAL, long("Job"))
@pytest.mark.parametrize(
    ("source", "max_restarts", "state", "restarts", "said"),
    [
        ("restart or hiccup()", 2, "succeeded", 1, None),
        ("restart or hiccup()", None, "failed", 0, "Address already in use"),
        ("break_down() if restart else hiccup()", 2, "failed", 1, "it would have to move"),
    ],
    ids=["given", "not given", "has to move"],
)
def test_a_job_that_nobody_follows_restarts_only_in_place_and_if_it_is_given_max_restarts(
    train, runner, site, source, max_restarts, state, restarts, said
):
    job = train(source, wait_for_completion=False, max_restarts=max_restarts).value["job"]
    options = {"job": job, "target": site.target(), "poke_interval": 0.2, "timeout": 200}
    ended = runner.run(operator=ZernelJobSensor, until="ended", **options).value
    assert (ended["state"], ended["restarts"]) == (state, restarts)
    if said:
        assert said in runner.run(operator=ZernelJobSensor, **options).diagnosis["message"]
