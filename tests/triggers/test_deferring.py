"""A deferred task's trigger, run in this process as a triggerer runs it."""

import asyncio
import time
from datetime import timedelta

from airflow_zernel import ZernelJobSensor, ZernelPodPhaseSensor
from airflow_zernel.triggers import base
from tests.support.sites import SSH, on


@on(SSH)
def test_a_trigger_that_is_cancelled_stops_the_job_without_a_call_of_on_kill(runner, site):
    task = runner.run("import time; time.sleep(3600)", launcher="direct", deferrable=True, **site.arguments())
    trigger, task.state = task.error.trigger, "failed"

    async def cancel():
        running = asyncio.ensure_future(anext(trigger.run()))
        await asyncio.sleep(0)
        running.cancel("by the user")
        await asyncio.wait([running])
        await trigger.cleanup()

    asyncio.run(cancel())

    site.wait_until_clean(trigger.slot)


def test_a_trigger_holds_back_an_answer_that_it_has_at_once(monkeypatch):
    class Prompt(base.OnceTrigger):
        def serialize(self):
            return "prompt", {}

        async def _wait_for_event(self):
            return {"answer": 42}

    async def fire(trigger):
        return await anext(trigger.run())

    monkeypatch.setattr(base, "WORKER_EXIT_SECONDS", 0.5)
    trigger, began = Prompt(), time.monotonic()
    trigger.trigger_id = 1

    assert asyncio.run(fire(trigger)).payload == {"answer": 42}
    assert time.monotonic() - began >= 0.49


@on(SSH)
def test_a_deferred_sensor_does_not_time_out_while_its_answer_is_held_back(runner, site):
    for sensor, arguments in {ZernelJobSensor: {"target": site.target()}, ZernelPodPhaseSensor: {}}.items():
        deferral = runner.run(operator=sensor, job="some-job", deferrable=True, timeout=1, **arguments).error

        assert deferral.timeout > timedelta(seconds=base.WORKER_EXIT_SECONDS)
