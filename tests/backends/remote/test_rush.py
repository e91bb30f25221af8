"""Many workers at one sshd with stock limits."""

import pytest

from airflow_zernel import targets
from tests.support import bed

TASKS = 200

pytestmark = [
    pytest.mark.long,
    pytest.mark.exclusive,
    pytest.mark.timeout(1800),
]


def test_200_tasks_that_log_in_at_once_all_succeed(runner, hosts, state_dir):
    """Each task has an event loop and so a connection of its own, as a worker has."""
    log = bed.state() / "logs/gpu1.log"
    before = len(log.read_text())
    target = targets.ssh(hosts.conn_id, state_dir=state_dir)
    tasks = [runner.start(command=["true"], target=target) for _ in range(TASKS)]

    returned = [task.wait(1500).value for task in tasks]
    assert [(value["state"], value["restarts"]) for value in returned] == [("succeeded", 0)] * TASKS
    assert "MaxStartups" in log.read_text()[before:], "the sshd turned nobody away, so this was no rush"
