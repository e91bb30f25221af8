"""CI runs a case of each promise on each target, against real parts. This table names them, so that none is lost."""

import sys

from tests.support.commands import run_command
from tests.support.workspace import CHECKOUT

DEFERRING = ("ssh", "slurm", "kubernetes")
TARGETS = ("local", *DEFERRING)


def cases(test, **ids):
    """The cases of one test, by their targets."""
    return {target: f"{test}[{case}]" for target, case in ids.items()}


# Kubernetes is shown with plain Jobs, which need nothing of ../shared/upstream.
PROMISES = {
    "One job": {
        "local": "operators/test_adoption.py::test_a_retry_keeps_the_job_as_it_began_and_says_so",
        **cases(
            "lifecycle/test_one_job.py::test_a_retry_after_a_killed_worker_trains_once",
            ssh="after the start-ssh",
            slurm="after the start-slurm",
            kubernetes="after the start-Job",
        ),
    },
    "No orphan": {
        **cases(
            "operators/test_every_target.py::test_a_task_that_is_marked_failed_lets_its_ranks_save_and_leaves_none",
            local="local",
        ),
        **cases(
            "lifecycle/test_no_orphan.py::test_a_deferred_task_that_is_ended_in_airflow_stops_its_job",
            ssh="marked failed-ssh",
            slurm="marked failed-slurm",
            kubernetes="marked failed-Job",
        ),
    },
    "True result": cases(
        "operators/test_every_target.py::test_one_failed_rank_stops_the_others_and_fails_the_task_with_its_error",
        local="local",
        ssh="ssh",
        slurm="slurm",
        kubernetes="Job",
    ),
    "Whole logs": {
        "local": "backends/test_contract.py::test_a_job_runs_once_and_gives_every_line_before_its_end[local]",
        **dict.fromkeys(
            DEFERRING,
            "lifecycle/test_triggerer_faults.py::test_the_log_resumes_after_a_restart_and_loses_nothing_in_a_crash",
        ),
    },
    "Independent": {
        "local": "backends/hosts/test_nodes.py::test_the_job_outlives_the_worker_and_the_channel",
        **dict.fromkeys(
            DEFERRING, "lifecycle/test_triggerer_faults.py::test_with_no_triggerer_a_job_still_keeps_its_deadline"
        ),
    },
    "Healing": {
        "local": "restarts/test_in_place.py::test_three_faults_cost_one_setup_and_no_new_place[local]",
        "slurm": "backends/slurm/test_faults.py::test_a_node_whose_power_is_cut_is_excluded[2-1]",
        **cases(
            "backends/test_lost_machines.py::test_a_lone_machine_that_is_cut_off_never_writes_beside_its_replacement",
            ssh="hosts",
            kubernetes="pods",
        ),
    },
    "Data in": {
        "slurm": "backends/slurm/test_jobs.py::test_files_travel_between_the_worker_and_the_nodes",
        **cases(
            "data/test_inputs.py::test_files_and_folders_are_on_every_node_after_setup_and_before_the_ranks",
            local="local",
            ssh="ssh",
            kubernetes="Job",
        ),
    },
    "Model out": {
        "slurm": "backends/slurm/test_jobs.py::test_files_travel_between_the_worker_and_the_nodes",
        **cases(
            "data/test_outputs.py::test_the_nodes_files_merge_into_one_folder_whose_marker_comes_last",
            local="local",
            ssh="ssh",
            kubernetes="Job",
        ),
    },
}


def test_the_table_has_each_promise_of_the_manual():
    table = (CHECKOUT / "docs/reliability.md").read_text().partition("| Promise |")[2].partition("\n\n")[0]
    promised = {row.split("|")[1].strip() for row in table.splitlines()[2:]}

    assert promised
    assert promised <= PROMISES.keys()


def test_ci_runs_a_case_of_each_promise_on_each_target():
    cells = {(promise, target): row.get(target) for promise, row in PROMISES.items() for target in TARGETS}
    files = {f"tests/{test.partition('::')[0]}" for test in cells.values() if test}
    collect = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "not (long or optin or gpu)"]

    in_ci = run_command(*collect, "-p", "no:cacheprovider", *sorted(files), cwd=CHECKOUT).stdout.splitlines()

    assert {cell: test for cell, test in cells.items() if f"tests/{test}" not in in_ci} == {}
