"""Many workers at one sshd with stock limits."""

import os

import pytest

from airflow_zernel import targets

pytestmark = [
    pytest.mark.optin,
    pytest.mark.exclusive,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not os.environ.get("ZERNEL_TEST_FRAMEWORKS"), reason="opt-in: see docs/ssh-hosts.md"),
]


def test_200_tasks_that_log_in_at_once_all_succeed(runner, hosts, state_dir):
    # A state folder each gives them a connection each, as separate workers have.
    pools = [targets.ssh(hosts.conn_id, state_dir=f"{state_dir}/{number}") for number in range(200)]
    tasks = [runner.start(command=["true"], target=target) for target in pools]
    assert [task.wait(1500).value["state"] for task in tasks] == ["succeeded"] * 200
