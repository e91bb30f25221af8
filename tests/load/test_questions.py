"""What many triggers ask of a triggerer that is slow to answer. A stand-in gives the answers."""

import asyncio
from types import SimpleNamespace

from airflow_zernel.runtime import identity
from airflow_zernel.runtime.connections import targets
from airflow_zernel.triggers import job
from airflow_zernel.triggers.job import ZernelJobTrigger

TRIGGERS = 20


class SlowAnswers:
    def __init__(self, answer):
        self._answer, self._open, self.most_open = answer, 0, 0

    async def __call__(self, question):
        self._open += 1
        self.most_open = max(self.most_open, self._open)
        await asyncio.sleep(0.02)
        self._open -= 1
        return self._answer


def in_each_trigger(work):
    async def run():
        await asyncio.gather(*(work(ZernelJobTrigger("slot", {}, {})) for _ in range(TRIGGERS)), return_exceptions=True)

    asyncio.run(asyncio.wait_for(run(), 120))


def test_questions_about_tasks_do_not_pile_up(monkeypatch):
    answers = SlowAnswers("failed")
    monkeypatch.setattr(identity, "atask_state", answers)
    monkeypatch.setattr(job, "STATE_INTERVAL", 0)
    monkeypatch.setattr(job, "STATE_SPACING", 0)

    in_each_trigger(lambda trigger: trigger._until_over(SimpleNamespace(record=SimpleNamespace(task=None))))

    assert answers.most_open == 1


def test_arriving_triggers_leave_threads_for_others(monkeypatch):
    answers = SlowAnswers(None)
    monkeypatch.setattr(targets, "abackend_for", answers)

    in_each_trigger(ZernelJobTrigger._open)

    assert answers.most_open == 3
