"""Work that hangs in `serve` holds up no other work, and does not pile up."""

import json
import os
import queue
import threading
from types import SimpleNamespace

import pytest

from airflow_zernel.agent.serve import answering, changes
from airflow_zernel.agent.serve.answering import DiskProbe, RequestRunner
from airflow_zernel.agent.serve.changes import ChangeWatcher, FileStamps
from airflow_zernel.agent.serve.disk import locked
from tests.support.waiting import wait_until


@pytest.fixture
def hang():
    release = threading.Event()
    yield lambda *_: release.wait()
    release.set()


def runner_of(operations, disk):
    """Return a function that makes a request, and one that gives the next reply."""
    replies = queue.Queue()
    runner = RequestRunner(operations, replies.put, disk)
    return lambda op, **args: runner.start({"id": 1, "op": op, "args": args}), lambda: json.loads(
        replies.get(timeout=60)
    )


def test_a_request_that_hangs_is_not_started_again_and_other_jobs_are_served(hang, monkeypatch):
    monkeypatch.setattr(answering, "REQUEST_SECONDS", 0)
    start, reply = runner_of({"read": lambda slot: hang() if slot == "hung" else slot}, SimpleNamespace(hangs=False))
    start("read", slot="hung")
    start("read", slot="hung")
    assert "still hangs" in reply()["stalled"]
    start("read", slot="sound")
    assert reply()["result"] == "sound"


def test_while_the_whole_disk_hangs_requests_fail_at_once_and_a_stop_is_still_tried(hang, monkeypatch, tmp_path):
    monkeypatch.setattr(answering, "DISK_TIMEOUT", 0)
    monkeypatch.setattr(os, "utime", hang)
    disk, done = DiskProbe(tmp_path), []
    wait_until(lambda: disk.hangs, "the probe to hang")
    start, reply = runner_of({op: lambda op=op: done.append(op) for op in ("read", "jobs.stop")}, disk)
    for op in ("read", "jobs.stop"):
        start(op)
        assert "state_dir hangs" in reply()["stalled"]
    assert wait_until(lambda: done, "the stop") == ["jobs.stop"]


def test_a_lock_that_is_held_blocks_no_other_path(tmp_path):
    with locked(tmp_path / "held"):
        for number in range(1000):
            with locked(tmp_path / str(number)):
                pass
    assert len(list(tmp_path.iterdir())) == 1001


def test_a_change_is_noticed_while_another_node_s_folder_hangs(hang, monkeypatch, tmp_path):
    monkeypatch.setattr(changes, "STUCK_SECONDS", 0)
    watcher, checked = ChangeWatcher(), threading.Event()
    hung = SimpleNamespace(have_changed=lambda: checked.set() or hang())
    wait_until(lambda: watcher.wait(hung, 0.2) or checked.is_set(), "the watcher to get stuck")

    stamps = FileStamps(tmp_path / "status.json")
    (tmp_path / "status.json").touch()
    waiter = threading.Thread(target=watcher.wait, args=(stamps, 3600), daemon=True)
    waiter.start()
    wait_until(lambda: not waiter.is_alive(), "the change to be noticed")
