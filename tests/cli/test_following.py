"""`airflow-zernel logs` on a job that moves to other machines."""

import subprocess

import pytest

from tests.support.sites import SSH, on
from tests.support.tiers import long
from tests.support.waiting import wait_until

SCRIPT = """
    import os, sys, time

    restart = os.environ["ZERNEL_RESTART"]
    print("start", restart)
    while not os.path.exists(f"{sys.argv[1]}/{restart}"):
        time.sleep(0.1)
    assert restart == "1", "GPU has fallen off the bus"
    print("done")
"""


@pytest.fixture
def follow(command, site, tmp_path):
    """Starts `logs --follow` on a task's job, by the name that the task's log gives it first."""
    started = []

    def follow(task):
        name, file = task.log.partition("Submitting job ")[2].partition(":")[0], tmp_path / "printed"
        with file.open("w") as out:
            words = [command.program, "logs", name, "--follow", *site.flags()]
            started.append(subprocess.Popen(words, env=command.env, stdout=out))
        return name, started[-1], lambda text: wait_until(lambda: text in file.read_text(), text, 120)

    yield follow
    for process in started:
        process.kill()
        process.wait()


@on(SSH, long("slurm"))
def test_it_follows_the_job_through_a_move_and_exits_at_its_end(runner, site, command, shared, follow):
    arguments = {"args": [shared.there], "launcher": "direct", "max_restarts": 1, "cleanup": "never"}
    task = runner.start(SCRIPT, **arguments, **site.arguments()).wait_for_log("] start 0")
    first_name, process, wait_for = follow(task)
    wait_for("[rank 0] start 0")

    (shared.here / "0").touch()
    wait_for("[rank 0] start 1")
    assert "] start 1" in command("logs", first_name, *site.flags()).stdout
    assert process.poll() is None

    (shared.here / "1").touch()
    wait_for("[rank 0] done")
    assert (process.wait(120), task.value["restarts"]) == (0, 1)


@pytest.mark.long
@pytest.mark.exclusive
@on(SSH)
def test_it_leaves_a_dead_host_for_the_spare_and_says_what_is_missing(runner, site, hosts, command, shared, follow):
    arguments = {"args": [shared.there], "launcher": "direct", "nodes": 2, "stop_grace": 1, "max_restarts": 1}
    target = site.arguments(hosts=hosts.names, lost_after=30)
    task = runner.start(SCRIPT, **arguments, **target, cleanup="never").wait_for_log("] start 0", 2)
    name, process, wait_for = follow(task)
    wait_for("[rank 1] start 0")

    hosts.power_off("gpu2")
    partial = command("logs", name, *site.flags(), check=False)
    assert (partial.returncode, "[rank 0] start 0" in partial.stdout) == (1, True)
    assert "The output of node 1 is missing" in partial.stderr

    task.wait_for_log("] start 1", 2)
    wait_for("[rank 1] start 1")
    (shared.here / "1").touch()
    assert (process.wait(120), task.value["restarts"]) == (0, 1)
