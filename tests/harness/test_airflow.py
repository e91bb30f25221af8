"""The Airflow stack does what the other tests rely on, shown with Airflow's own operators."""

import signal

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

DEFERRING = """
    from datetime import timedelta
    from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
    from airflow.sdk import DAG

    with DAG(DAG_ID):
        TimeDeltaSensor(task_id="wait", delta=timedelta(hours=1), deferrable=True)
"""
TRIGGER_STARTED = "trigger starting"


def test_a_run_shows_its_log_xcom_and_rendered_fields(airflow):
    source = """
        from pathlib import Path
        from airflow.sdk import DAG, task

        @task
        def greet(name):
            print("hello", name)
            return {"beside": (Path(__file__).parent / "data/word.py").read_text()}

        with DAG(DAG_ID):
            greet("{{ dag_run.conf.name }} {{ var.value.harness_surname }}")
    """
    airflow.add_variable("harness_surname", "Lovelace")
    task = airflow.write_dag(source, {"data/word.py": "not Python"}).trigger({"name": "Ada"}).wait().task("greet")

    assert "hello Ada Lovelace" in task.log()
    assert task.xcoms() == {"return_value": {"beside": "not Python"}}
    assert task.rendered_fields()["op_args"] == ["Ada Lovelace"]
    assert not airflow.sql("SELECT 1 FROM import_error WHERE filename LIKE '%word.py'")


def test_a_dag_that_does_not_import_says_why(airflow):
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        airflow.write_dag("1 / 0")


def test_a_killed_worker_is_retried(airflow):
    source = """
        import signal
        from airflow.sdk import DAG, task

        @task(retries=1, retry_delay=0)
        def work(ti):
            print("at work")
            if ti.try_number == 1:
                signal.pause()
            raise ValueError("second try")

        with DAG(DAG_ID):
            work()
    """
    task = airflow.write_dag(source).trigger().task("work").wait_for_log("at work")
    task.kill_worker(signal.SIGKILL)
    task.wait("failed", try_number=2)

    assert "ValueError: second try" in task.log(2)
    assert "second try" not in task.log(1)


def test_a_deferred_task_can_be_cleared_marked_and_deleted(airflow):
    run = airflow.write_dag(DEFERRING).trigger()
    task = run.task("wait").wait("deferred").wait_for_log(TRIGGER_STARTED)
    assert "moment" in task.trigger_row()["kwargs"]

    first_id = task.id
    task.clear()
    assert task.wait("deferred", try_number=2).id != first_id

    task.mark("failed")
    run.wait("failed").delete()
    assert task.row() is None


@pytest.mark.exclusive
def test_a_second_triggerer_takes_over_from_a_frozen_one(airflow):
    run = airflow.write_dag(DEFERRING).trigger()
    task = run.task("wait").wait_for_log(TRIGGER_STARTED)

    airflow.triggerer.freeze()
    second = airflow.second_triggerer.start()
    wait_until(lambda: task.trigger_row()["triggerer_id"] == second, "the takeover")
    airflow.triggerer.kill()
    run.mark("failed")


def test_a_fault_needs_the_exclusive_marker(airflow):
    with pytest.raises(AssertionError, match="exclusive"):
        airflow.triggerer.stop()
