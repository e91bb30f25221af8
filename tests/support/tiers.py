"""The opt-in tier of tests that take longer than CI has. Most need a live Airflow, at seconds for each task."""

import os

import pytest

# The tests that are marked `slow` and have one of these in their id,
LONG = (
    "tests/examples/test_examples.py",
    "tests/harness/",
    "tests/lifecycle/",
    "tests/manifests/",
    "tests/ui/",
    "test_a_task_waits_for_cards_without_a_worker",
    "test_all_three_modes_in_a_real_airflow",
)
# less one for each promise.
ALWAYS = (
    "killed_worker_trains_once[after the start",
    "stops_its_job[cleared in a paused DAG",
    "stops_its_job[marked failed",
    "test_a_clear_replaces_a_running_job_and_a_finished_one[ssh]",
    "test_a_secret_is_nowhere",
    "test_run_timeout_fails_the_task",
    "test_the_log_resumes_after_a_restart",
)


def hold_back(item):
    is_long = any(part in item.nodeid for part in LONG) and not any(part in item.nodeid for part in ALWAYS)
    if is_long and item.get_closest_marker("slow") and os.environ.get("ZERNEL_TEST_LONG") != "1":
        item.add_marker("optin")
        item.add_marker(pytest.mark.skip(reason="in the long tier: set ZERNEL_TEST_LONG=1"))
