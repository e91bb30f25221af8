"""Many workers at one sshd with stock limits."""

import threading

import pytest

from airflow_zernel import targets
from airflow_zernel.core.worker import Worker
from tests.support import bed

TASKS = 200

pytestmark = [
    pytest.mark.long,
    pytest.mark.exclusive,
    pytest.mark.timeout(1800),
]


def test_200_tasks_that_log_in_at_once_all_succeed(runner, hosts, state_dir, monkeypatch):
    """Each task has an event loop and so a connection of its own, as a worker has."""
    together = threading.Barrier(TASKS)

    def submit(*arguments, real=Worker.submit):
        together.wait(600)  # or a quick machine would finish each login before the next begins
        return real(*arguments)

    monkeypatch.setattr(Worker, "submit", submit)
    log = bed.state() / "logs/gpu1.log"
    before = len(log.read_text())
    target = targets.ssh(hosts.conn_id, state_dir=state_dir)
    tasks = [runner.start(command=["true"], target=target) for _ in range(TASKS)]

    returned = [task.wait(1500).value for task in tasks]
    assert [(value["state"], value["restarts"]) for value in returned] == [("succeeded", 0)] * TASKS
    assert "MaxStartups" in log.read_text()[before:], "the sshd turned nobody away, so this was no rush"
