"""A deferral that goes wrong on Airflow's side costs the job nothing, and no wait goes on for ever."""

import asyncio
from types import SimpleNamespace

import pytest

from airflow_zernel.core import setbacks
from airflow_zernel.core.errors import Overdue, Refused, Unreachable
from airflow_zernel.core.output.transcribing import Transcriber
from airflow_zernel.core.setbacks import Setbacks, TriggerFailure
from tests.support.logs import ListLog
from tests.support.records import draft
from tests.support.xcoms import XComs

NEW, FOLLOWED = draft().replace(started=True), draft().replace(started=True, phase="running")


class Try:
    """Each call is another worker's, which knows only what is in the XComs."""

    def __init__(self):
        self.xcoms, self.log, self.now = XComs(), ListLog(), 1e9

    def sees_the_job(self, kind, record=NEW):
        failure = TriggerFailure(error="It cannot follow.", kind=kind)
        return asyncio.run(Setbacks(self.xcoms, self.log).may_defer_again(failure, record))

    def is_blind(self, latest_end=None, **failure):
        failure = TriggerFailure(error="It cannot follow.", kind="unanswered", **failure) if failure else None
        asyncio.run(Setbacks(self.xcoms, self.log).wait_out("job", Unreachable("No route."), failure, latest_end))


@pytest.fixture
def task(monkeypatch):
    task = Try()
    monkeypatch.setattr(setbacks, "time", SimpleNamespace(time=lambda: task.now))
    return task


def test_a_worker_follows_the_job_itself_once_the_trigger_keeps_crashing(task):
    assert [task.sees_the_job("crashed") for _ in range(3)] == [True, True, False]


def test_crashes_that_are_far_apart_do_not_add_up(task):
    for _ in range(10):
        assert task.sees_the_job("crashed")
        task.now += 3600


def test_the_event_of_the_first_release_s_trigger_counts_as_a_crash():
    assert TriggerFailure.model_validate({"error": "It failed."}).kind == "crashed"


@pytest.mark.parametrize(("kind", "record"), [("denied", NEW), ("denied", FOLLOWED), ("unanswered", NEW)])
def test_a_triggerer_that_twice_does_not_see_what_the_worker_sees_is_an_error(task, kind, record):
    assert task.sees_the_job(kind, record)
    with pytest.raises(Refused, match=r"It cannot follow.\nThis worker can reach the job. A triggerer needs"):
        task.sees_the_job(kind, record)


def test_a_job_that_a_triggerer_once_reached_outlasts_that_triggerer_s_outage(task):
    assert [task.sees_the_job("unanswered", FOLLOWED) for _ in range(2)] == [True, False]


def test_an_outage_between_two_disagreements_explains_them(task):
    assert task.sees_the_job("unanswered")
    task.is_blind()
    assert task.sees_the_job("unanswered")


def test_an_outage_is_waited_out_for_a_day(task):
    for _ in range(24 * 6):
        task.is_blind()
        task.now += 600
    with pytest.raises(Unreachable, match=r"out of reach, and it has been so for 24 hours. No route."):
        task.is_blind()


def test_an_outage_ends_at_the_time_limit_that_a_trigger_knew_and_the_output_is_logged(task):
    transcriber = Transcriber(ListLog(), task.xcoms, "somewhere")
    transcriber.info("[rank 0] the last words")
    task.is_blind(overdue_at=task.now + 100, transcript=transcriber.transcript)
    task.now += 100

    with pytest.raises(Overdue, match="its time limit has passed"):
        task.is_blind(latest_end=task.now + 1000)
    assert task.log.count("[rank 0] the last words") == 1


def test_the_task_s_own_limit_does_not_move_with_each_look(task):
    task.is_blind(latest_end=task.now + 100)
    task.now += 100
    with pytest.raises(Overdue):
        task.is_blind(latest_end=task.now + 100)


def test_a_history_that_cannot_be_read_or_written_ends_nothing(task):
    task.xcoms.is_down = True
    task.is_blind()
    assert task.sees_the_job("denied")
