"""The opt-in tier of tests that take longer than CI has. Most need a live Airflow, at seconds for each task."""

import os

import pytest

# The tests that are marked `slow` and have one of these in their id,
LONG = (
    "tests/examples/test_examples.py",
    "tests/harness/",
    "tests/lifecycle/",
    "tests/backends/kubernetes/manifests/",
    "tests/cli/test_doctor.py",
    "tests/ui/test_tab.py",
    "test_a_downstream_dag_starts_with",
    "test_it_holds_no_worker_when_deferred",
    "test_a_task_waits_for_cards_without_a_worker",
    "test_all_three_modes_in_a_real_airflow",
)
# less one for each promise, and those that are cheap for what they show.
ALWAYS = (
    "killed_worker_trains_once[after the start",
    "stops_its_job[cleared in a paused DAG",
    "stops_its_job[marked failed",
    "test_a_clear_replaces_a_running_job_and_a_finished_one[ssh]",
    "test_a_secret_is_nowhere",
    "test_run_timeout_fails_the_task",
    "test_the_log_resumes_after_a_restart",
    "test_a_claim_that_was_kept",
    "test_a_time_to_live_cannot",
    "test_a_written_status_gives_the_verdict",
    "test_cleanup_keeps_what_it_is_told_to",
    "test_nothing_is_served_without_a_login",
    "test_the_api_server_accepts_each_upstream_example",
    "tests/backends/kubernetes/manifests/test_profile.py",
)


def hold_back(item):
    is_long = any(part in item.nodeid for part in LONG) and not any(part in item.nodeid for part in ALWAYS)
    if is_long and item.get_closest_marker("slow") and os.environ.get("ZERNEL_TEST_LONG") != "1":
        item.add_marker("optin")
        item.add_marker(pytest.mark.skip(reason="in the long tier: set ZERNEL_TEST_LONG=1"))
