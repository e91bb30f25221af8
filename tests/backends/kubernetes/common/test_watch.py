"""What goes wrong in a watch's background tasks reaches its consumer."""

import asyncio
from contextlib import aclosing

import pytest

from airflow_zernel.backends.kubernetes.api.informer import Informer
from airflow_zernel.backends.kubernetes.api.logs import LogFollower
from airflow_zernel.backends.kubernetes.common import log_tasks
from airflow_zernel.backends.kubernetes.common.wakeup import Wakeup
from tests.backends.kubernetes.manifests.place import FOREVER, Place
from tests.support.namespaces import UNTIL_RESTARTED


@pytest.mark.parametrize("is_manifest", [False, True], ids=["training", "manifest"])
def test_an_error_or_a_leaked_cancellation_is_raised(ns, monkeypatch, is_manifest):
    place = Place(ns.cluster, ns.name, ns.runner)
    task = (place.run if is_manifest else ns.run)(
        place.job(FOREVER) if is_manifest else UNTIL_RESTARTED, wait_for_completion=False
    )

    async def follow(backend):
        async with aclosing(backend.watch(await backend.records.read(task.value["job"]))) as facts:
            async for _ in facts:
                pass

    for owner, method in ((Informer, "_watch"), (LogFollower, "_read")):
        for error, words in ((KeyError("a bug"), "a bug"), (asyncio.CancelledError(), "cancelled unexpectedly")):

            def fail(*arguments, error=error, **options):
                raise error

            with monkeypatch.context() as patch, pytest.raises((KeyError, RuntimeError), match=words):
                patch.setattr(owner, method, fail)
                ns.with_backend(lambda backend: asyncio.wait_for(follow(backend), 60))


def test_the_cursor_gets_no_more_streams_than_its_limit_across_watchers(monkeypatch):
    monkeypatch.setattr(log_tasks, "MAX_STREAMS", 3)
    logs = log_tasks.LogTasks(Wakeup(), ["old", "older"])

    assert [logs.admit(stream) for stream in ("new", "newer", "old", "new")] == [True, False, True, True]
    assert logs.has_refused


def test_a_watch_keeps_one_timer_however_often_it_asks(monkeypatch):
    async def live_timers():
        loop, wakeup, timers = asyncio.get_running_loop(), Wakeup(), []
        call_at = loop.call_at
        monkeypatch.setattr(loop, "call_at", lambda *given: timers.append(call_at(*given)) or timers[-1])
        for seconds in range(1000, 900, -1):
            wakeup.look_again(seconds)
        return sum(not timer.cancelled() for timer in timers)

    assert asyncio.run(live_timers()) == 1
