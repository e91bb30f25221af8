"""Only a clear answer from Airflow ends a job. The real trigger follows a real local job here."""

import asyncio

import pytest
from airflow.sdk.execution_time import comms

from airflow_zernel.bridge import identity, registry
from airflow_zernel.core.identity import Task
from airflow_zernel.triggers import job as job_module
from airflow_zernel.triggers.job import ZernelJobTrigger
from tests.support.logs import ListLog
from tests.support.scripts import TICKER


class Log(ListLog):
    def info(self, text, *values):
        self.append(text)

    exception = ListLog.warning


@pytest.fixture
def trigger(runner, site, monkeypatch):
    """Of a job that is training, and whose task is deferred."""
    task = runner.start(TICKER, args=[site.gate], launcher="direct", retries=1, **site.arguments())
    task.wait_for_log("tick 3").drain().wait()
    task.state = "deferred"
    monkeypatch.setattr(ZernelJobTrigger, "log", Log())
    monkeypatch.setattr(job_module, "STATE_INTERVAL", 0.05)
    monkeypatch.setattr(job_module, "STATE_SPACING", 0)
    slot = identity.task_of(task, identity.deployment_id()).slot
    yield ZernelJobTrigger(slot, registry.backend_for(site.target()).target, identity.attempt_of(task).model_dump())
    site.open_gate()
    site.wait_until_quiet()


def cancelled(question):
    """As Airflow's decoder leaves a question when its triggerer stops."""
    raise asyncio.CancelledError


def renamed(question):
    return comms.TaskStatesResult(task_states={question.run_ids[0]: {"train/-1": "deferred"}})


def regrouped(question):
    return comms.TaskStatesResult(task_states={"train": {question.run_ids[0]: "deferred"}})


def broken(question):
    raise ConnectionResetError


@pytest.mark.parametrize("answer", [cancelled, renamed, regrouped, broken])
def test_a_question_that_gets_no_clear_answer_stops_nothing(runner, site, trigger, monkeypatch, answer):
    asked = []

    async def asend(question):
        if not isinstance(question, comms.GetTaskStates):
            return runner.send(question)
        asked.append(question)
        return answer(question)

    async def follow():
        running = asyncio.ensure_future(anext(trigger.run()))
        while len(asked) < 3:
            assert not running.done()
            await asyncio.sleep(0.01)
        running.cancel("as if by a user")
        await asyncio.wait([running])
        await trigger.cleanup()

    monkeypatch.setattr(runner, "asend", asend)
    asyncio.run(asyncio.wait_for(follow(), 120))

    assert site.live()
    assert not any("Stopping" in entry for entry in trigger.log)
    assert "Airflow did not give the task's state" in trigger.log[-1]


@pytest.mark.parametrize(
    ("states", "map_index", "state"),
    [({}, -1, None), ({"r": {"t": None}}, -1, None), ({"r": {"t_2": "failed"}}, 2, "failed")],
    ids=["deleted", "cleared", "mapped"],
)
def test_a_clear_answer_is_understood(runner, monkeypatch, states, map_index, state):
    monkeypatch.setattr(runner, "send", lambda question: comms.TaskStatesResult(task_states=states))
    task = Task(deployment="", dag_id="d", task_id="t", run_id="r", map_index=map_index)
    assert identity.task_state(task) == state


def test_an_error_in_the_question_s_own_task_reaches_the_task(trigger, monkeypatch):
    async def follow():
        try:
            return await anext(trigger.run())
        finally:
            await trigger.cleanup()

    monkeypatch.setattr(job_module, "rest_after", lambda *arguments: 1 / 0)
    trigger.trigger_id = None

    assert "ZeroDivisionError" in asyncio.run(asyncio.wait_for(follow(), 120)).payload["error"]
