"""What a resumed task makes of its trigger's failure. `tests/lifecycle/test_bad_days.py` has it in a live Airflow."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_zernel.bridge import registry
from airflow_zernel.bridge.versions import TaskDeferred
from airflow_zernel.exceptions import TrainingFailed
from tests.support.scripts import TICKER
from tests.support.waiting import wait_until


@pytest.fixture
def deferred(runner, site, monkeypatch):
    """A task that has deferred, with a local job in place of one that a triggerer could follow."""
    monkeypatch.setitem(registry.TARGET_TYPES, "local", replace(registry.TARGET_TYPES["local"], can_defer=True))
    task = runner.start(TICKER, args=[site.gate], launcher="direct", stop_grace=1, deferrable=True, **site.arguments())
    assert isinstance(task.error, TaskDeferred)
    yield task
    site.open_gate()
    site.wait_until_quiet()


@pytest.mark.parametrize("kind", ["denied", "unanswered"])
def test_a_triggerer_that_never_sees_the_job_ends_the_task_in_one_error(deferred, site, kind):
    def resume():
        event = {"error": "The triggerer cannot follow the job.", "kind": kind}
        deferred.operator.execute_complete(deferred.context, event, **deferred.error.kwargs)

    with pytest.raises(TaskDeferred):
        resume()
    with pytest.raises((TrainingFailed, TaskDeferred)) as ended:
        resume()

    assert "This worker can reach the job" in str(ended.value), deferred.log
    assert not site.live()


def test_a_crashed_trigger_s_job_is_found_once_its_target_can_be_rendered(deferred, site):
    answers = iter([None, None])  # as from a secrets backend that is down, twice
    context = {**deferred.context, "look_up": lambda: next(answers, str(site.state_dir)) or 1 // 0}
    deferred._ti_context_from_server = SimpleNamespace(next_method="__fail__")
    deferred.operator.target = {**site.target(), "state_dir": "{{ look_up() }}"}
    deferred.operator.render_template_fields(context)

    with pytest.raises(TaskDeferred):
        deferred.operator.resume_execution("__fail__", {"error": "Trigger failure"}, context)
    assert "Waiting: The job cannot be found, since target cannot be rendered now." in deferred.log
    wait_until(site.live, "the job to run on")
