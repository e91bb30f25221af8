"""Restarting, killing, freezing or replacing a triggerer stops nothing."""

import re
import time
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.exclusive
START_TIMEOUT = 25


def wait_for_more_lines(jobs):
    for job, seen in [(job, max(job.numbers(), default=0)) for job in jobs]:
        wait_until(lambda job=job, seen=seen: max(job.numbers(), default=0) > seen + 20, "more lines", timeout=240)


def test_the_log_resumes_after_a_restart_and_loses_nothing_in_a_crash(airflow, jobs):
    endless = {"LINES": 10**9, "BURST": 1}
    for job in jobs:
        job.trigger(env=endless, start_timeout=START_TIMEOUT)
    for job in jobs:
        job.wait_until_training()
    started = time.monotonic()

    airflow.triggerer.stop()
    airflow.triggerer.start()
    wait_for_more_lines(jobs)
    for job in jobs:
        numbers = job.numbers()
        assert numbers == list(range(len(numbers)))

    wait_until(lambda: time.monotonic() > started + START_TIMEOUT, "start_timeout to pass")
    long_before = (datetime.now(timezone.utc) - timedelta(seconds=15)).isoformat()
    airflow.triggerer.kill()
    airflow.triggerer.start()
    wait_for_more_lines(jobs)
    for job in jobs:
        numbers = job.numbers()
        assert set(numbers) == set(range(max(numbers) + 1))
        older = "\n".join(each["event"] for each in job.task.log_records() if each.get("timestamp", "") < long_before)
        assert all(numbers.count(int(number)) == 1 for number in re.findall(r"\[rank 0\] line (\d+)", older))
        assert job.task.state == "deferred"
        job.assert_started_by(1)
        job.task.mark("failed")
    for job in jobs:
        job.assert_stopped_gently()


@pytest.mark.long
def test_a_frozen_triggerer_that_wakes_after_another_took_over_stops_nothing(airflow, jobs):
    for job in jobs:
        job.trigger()
    for job in jobs:
        job.wait_until_training()

    airflow.triggerer.freeze()
    second = airflow.second_triggerer.start()
    wait_until(lambda: all(job.task.trigger_row()["triggerer_id"] == second for job in jobs), "the takeover", 120)
    airflow.triggerer.wake()
    for job in jobs:
        job.task.wait_for_log("trigger completed")
        assert "Stopping" not in job.task.log()
    for job in jobs:
        assert job.finish() == 1
        assert job.task.try_number == 1


def test_with_no_triggerer_a_job_still_keeps_its_deadline(airflow, jobs):
    airflow.triggerer.stop()
    for job in jobs:
        job.trigger(run_timeout=5).task.wait("deferred")
    for job in jobs:
        wait_until(lambda job=job: not job.here or (job.here / "saved-1").exists(), "the ranks to be stopped", 120)
        job.site.wait_until_quiet()
    airflow.triggerer.start()
    for job in jobs:
        assert job.task.wait("failed").xcom("diagnosis")["cause"] == "timeout"
        assert "[rank 1] started by try 1" in job.task.log()
