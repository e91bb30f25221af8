"""The log page of a task that has ended has the job's output, each line once, however Airflow is deployed."""

import json
import re

import pytest

from tests.support.sites import Pods
from tests.support.tiers import long
from tests.support.waiting import wait_until

# It prints in turns, each when its cue exists. The first generation then fails in a way that restarts the job.
TURNS = """
    import os, sys, time
    shared, restart = sys.argv[2], os.environ["ZERNEL_RESTART"]
    os.umask(0)
    os.makedirs(shared, exist_ok=True)
    for turn, count in enumerate(map(int, os.environ["COUNTS"].split())):
        while turn and not os.path.exists(f"{shared}/cue-{restart}-{turn}"):
            time.sleep(0.1)
        for number in range(count):
            print(f"said {restart} {turn} {number} {os.urandom(35).hex()}")
            time.sleep(0.1 if number % 200 == 199 else 0)
        print(f"finished {restart} {turn}")
    if int(restart) < int(os.environ["FAULTS"]):
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
"""


def start(job, counts, faults=0, **arguments):
    env = {"COUNTS": " ".join(map(str, counts)), "FAULTS": faults}
    return job.trigger(source=TURNS, nodes=1, env=env, max_restarts=faults, **arguments).task


def cue(job, restart, turn):
    job.task.wait_for_log(f"finished {restart} {turn - 1}", timeout=300)
    (job.here / f"cue-{restart}-{turn}").touch()


def said(text):
    return [tuple(map(int, each)) for each in re.findall(r"^\[rank 0\] said (\d) (\d) (\d+) ", text, re.MULTILINE)]


def lines_in(text):
    """A slow triggerer leaves some out, and puts a line of its own in their place."""
    return len(said(text)) + text.count("left out of the live log")


def all_of(counts, generations=1):
    return [(each, turn, n) for each in range(generations) for turn, count in enumerate(counts) for n in range(count)]


def final_page(task, last_words):
    """A worker uploads its log after the task has ended."""
    return wait_until(lambda: last_words in (page := task.log_page()) and page, f"{last_words!r} on the page", 120, 2)


def assert_nothing_is_kept(job):
    job.site.wait_until_clean(job.slot)
    assert [key for key in job.task.xcoms() if key.startswith("_zernel_log_")] == []


@pytest.mark.exclusive
@pytest.mark.parametrize(
    ("airflow", "site"),
    [("split", "Job"), long("split-s3", "ssh"), long("split", "ssh"), long("split-s3", "Job"), long("single", "Job")],
    indirect=True,
)
def test_every_line_is_there_once_after_a_restart_of_the_triggerer_and_of_the_job(job, airflow):
    counts = [1500, 300, 5]
    task = start(job, counts, faults=1)
    task.wait_for_log("finished 0 0")
    wait_until(lambda: "finished 0 0" in task.log_page(), "the live page")
    airflow.triggerer.stop()
    cue(job, 0, 1)
    airflow.triggerer.start()
    for restart, turn in ((0, 2), (1, 1), (1, 2)):
        cue(job, restart, turn)

    page = final_page(task.wait("success"), "finished 1 2")
    assert said(page) == all_of(counts, generations=2)
    assert page.count("Restarting all ranks") == 1
    assert_nothing_is_kept(job)


@pytest.mark.long
@pytest.mark.exclusive
@pytest.mark.parametrize(("airflow", "site"), [("split", "Job"), ("split-s3", "Job")], indirect=True)
def test_what_a_triggerer_saw_before_it_shut_down_outlasts_the_pod(job, airflow):
    task = start(job, [300, 5], faults=0).wait_for_log("finished 0 0")
    airflow.triggerer.stop()
    assert isinstance(job.site, Pods)
    job.site.cluster.evict(job.site.live()[0], job.site.namespace)
    wait_until(lambda: not job.site.cluster.list("Pod", job.site.namespace), "the pod and its log to go")
    airflow.triggerer.start()
    cue(job, 1, 1)

    page = final_page(task.wait("success"), "finished 1 1")
    assert said(page) == [each for each in all_of([300, 5], generations=2) if each[:2] != (0, 1)]


@pytest.mark.long
@pytest.mark.exclusive
@pytest.mark.parametrize(("airflow", "site"), [("split", "ssh"), ("split-s3", "ssh")], indirect=True)
def test_a_killed_triggerer_neither_loses_nor_repeats_a_line(job, airflow):
    counts = [3000, 3000]
    task = start(job, counts).wait_for_log("said 0 0 1500 ")
    airflow.triggerer.kill()
    airflow.triggerer.start()
    cue(job, 0, 1)

    assert said(final_page(task.wait("success"), "finished 0 1")) == all_of(counts)


@pytest.mark.long
@pytest.mark.exclusive  # A triggerer that gets too little CPU leaves lines out, and the rest may then fit the page.
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("airflow", "site"), [("split", "ssh"), ("split-s3", "ssh")], indirect=True)
def test_a_long_log_shows_its_ends_and_says_where_the_rest_is(job, airflow):
    count = 110_000
    task = start(job, [0, count])
    cue(job, 0, 1)
    page = final_page(task.wait("success", timeout=500), "finished 0 1")

    numbers, each_end = [number for *_, number in said(page)], 3 * 2**20 // 100
    assert numbers[:each_end] + numbers[-each_end:] == [*range(each_end), *range(count - each_end, count)]
    ((left_out, folder),) = re.findall(r"(\d+) lines of the live log are left .* has them: [^:]+:(\S+)\. Set", page)
    files = (airflow.disk("triggerer") / "airflow" / folder.removeprefix(f"{airflow.home}/")).iterdir()
    live_log = "\n".join(json.loads(entry)["event"] for file in files for entry in file.read_text().splitlines())
    assert int(left_out) == lines_in(live_log) - lines_in(page)
    if airflow.store:
        uploads = airflow.store.read(f"airflow/dag_id={job.dag.dag_id}/")
        assert sum(len(text) for key, text in uploads.items() if ".trigger." in key) == 0
    assert_nothing_is_kept(job)


@pytest.mark.long
@pytest.mark.exclusive
@pytest.mark.parametrize(("airflow", "site"), [("split", "Job"), ("split-s3", "Job")], indirect=True)
def test_the_output_of_a_task_that_is_marked_failed_is_kept(job, airflow):
    task = start(job, [1500, 10, 10]).wait_for_log("finished 0 0")
    airflow.triggerer.stop()
    airflow.triggerer.start()
    cue(job, 0, 1)
    task.wait_for_log("finished 0 1").mark("failed")
    task.wait_for_log("End of trigger").wait_for_log("has ended: cancelled")
    job.site.wait_until_clean(job.slot)

    if airflow.store:
        assert said(final_page(task, "has ended: cancelled")) == all_of([1500, 10])
    else:
        assert f"airflow-zernel logs {job.slot}" in task.log_page()

        def printed():
            return airflow.cli("airflow-zernel", "logs", job.slot, *job.site.flags(), check=False).stdout

        assert said(wait_until(printed, "the clean-up to be recorded", 180)) == all_of([1500, 10])
