"""Nothing slow stands between a job and its restart or its stop. The target is the simulation's."""

import asyncio
import re
import threading

import pytest
from upath import UPath

from airflow_zernel.core import monitor as monitor_module
from airflow_zernel.core.launch import launch, stage
from airflow_zernel.core.monitor import Monitor
from airflow_zernel.core.output import relay
from airflow_zernel.core.output.archive import Archive
from airflow_zernel.core.pace import Pace
from airflow_zernel.core.submission import take_slot
from airflow_zernel.core.worker import STOPPED_IN_AIRFLOW
from tests.core.output.test_relay import batch
from tests.simulation import backend as backend_module
from tests.simulation.machines import Script
from tests.simulation.target import Target
from tests.support.logs import ListLog
from tests.support.records import TASK, draft

LINES = 5000


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(monitor_module, "RESTART_DELAY", 0.2)
    monkeypatch.setattr(backend_module, "KEPT_LINES", LINES)


async def start(ends="ecc", seconds=0.1, **spec):
    target = Target(asyncio.get_running_loop(), "pool", machines=2)
    target.script_for = lambda record: Script(setup=0, seconds=seconds, lines=(LINES,), ends=ends, saving=0)
    job = await take_slot(target.backend(), draft(max_restarts=1, **spec), ListLog())
    await stage(job, None)
    await launch(job, {})
    return job, target


def run(work):
    return asyncio.run(asyncio.wait_for(work, 60))


async def hang(*arguments):
    await asyncio.Future()


def accounted_for(log):
    text = "\n".join(log)
    return len(re.findall(r"\] line ", text)) + sum(map(int, re.findall(r"(\d+) lines left out", text)))


@pytest.mark.parametrize("slow", ["the log's budget", "the log's pipe", "the tab"])
def test_a_restart_does_not_wait_for(slow, monkeypatch):
    async def follow():
        monkeypatch.setattr(relay, "_pace", Pace())
        if slow == "the log's budget":  # other jobs have taken the next hour of it
            await relay._pace.wait_turn(3600)
        job, _ = await start()
        options = {"the log's pipe": {"room": hang}, "the tab": {"observer": hang}}.get(slow, {})
        await Monitor(job, **options).follow()
        return job

    job = run(follow())

    assert len(job.record.restarts) == 1
    assert accounted_for(job.log) == LINES
    assert f"line 0 0 {LINES - 1}" in "\n".join(job.log)
    assert job.log[-1].startswith("Restarting all ranks")


def test_a_slow_store_holds_up_no_restart_and_still_gets_the_whole_log(tmp_path):
    is_back = threading.Event()

    async def follow():
        job, _ = await start(log_dir=f"file://{tmp_path}")
        monitor = Monitor(job, lambda url: is_back.wait(60) and UPath(url))
        await monitor.follow()
        assert len(job.record.restarts) == 1
        is_back.set()
        await monitor.wait_for_uploads()

    run(follow())

    [whole] = (tmp_path / TASK.slot).iterdir()
    assert len(whole.read_text().splitlines()) == LINES


def test_slow_uploads_leave_the_shared_threads_free(tmp_path):
    begun, is_back = threading.Semaphore(0), threading.Event()

    def storage(url):
        begun.release()
        is_back.wait(60)
        return UPath(url)

    async def upload():
        archives = [Archive(draft(log_dir=f"file://{tmp_path}/{n}"), storage, ListLog()) for n in range(40)]
        for archive in archives:
            await archive.add(batch(0, 1))
        closing = asyncio.gather(*(archive.close() for archive in archives))
        for _ in archives:
            assert await asyncio.to_thread(begun.acquire, timeout=30)
        is_back.set()
        assert all(await closing)

    run(upload())


def test_a_stop_reaches_the_nodes_while_the_log_is_blocked():
    async def stop():
        job, target = await start(ends="success", seconds=600)
        job.record = await job.backend.records.write(job.record.replace(deadline=1.0))
        following = asyncio.create_task(Monitor(job, room=hang, observer=hang).follow())
        while target.generations[0].agents[0].is_alive:
            await asyncio.sleep(0.01)
        following.cancel()
        return job.record.failure

    assert run(stop()) not in (None, STOPPED_IN_AIRFLOW)


@pytest.mark.parametrize("error", [KeyError("a bug"), asyncio.CancelledError()], ids=["error", "leaked cancellation"])
@pytest.mark.parametrize("where", ["watch", "room", "observer"])
def test_no_background_task_ends_silently(where, error):
    def fail(*arguments):
        raise error

    async def follow():
        job, target = await start(ends="success", seconds=600)
        if where == "watch":
            target.on_watch = fail
        await Monitor(job, **({} if where == "watch" else {where: fail})).follow()

    with pytest.raises((KeyError, RuntimeError), match=r"a bug|cancelled unexpectedly"):
        run(follow())
