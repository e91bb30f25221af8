"""What a resumed task makes of its trigger's failure. `tests/lifecycle/test_bad_days.py` has it in a live Airflow."""

from dataclasses import replace

import pytest
from airflow.sdk.exceptions import TaskDeferred

from airflow_zernel.bridge import registry
from airflow_zernel.exceptions import TrainingFailed
from tests.support.scripts import TICKER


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
