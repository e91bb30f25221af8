"""A trigger waits for Airflow's API server only if that is known to be down."""

import asyncio
import http.server
import threading

import pytest

from airflow_zernel.bridge import api_server
from tests.support.logs import ListLog


class Health(http.server.BaseHTTPRequestHandler):
    """A stand-in for the API server, behind a load balancer."""

    def do_GET(self):
        self.server.paths.append(self.path)
        self.send_error(self.server.status)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Health) as server:
        server.paths, server.status = [], 503
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AIRFLOW__API__BASE_URL", f"http://127.0.0.1:{server.server_port}/airflow")
        monkeypatch.setattr(api_server, "POLL_SECONDS", 0.01)
        monkeypatch.setattr(api_server, "START_SECONDS", 0)
        yield server
        server.shutdown()


def run(work):
    asyncio.run(asyncio.wait_for(work, 60))


@pytest.mark.parametrize("knows_it", ["it has answered before", "all of Airflow is starting"])
def test_it_waits_out_an_outage_and_says_so_once(server, monkeypatch, knows_it):
    api, log = api_server.ApiServer(), ListLog()

    async def outage():
        if knows_it == "it has answered before":
            server.status = 403
            await api.make_contact()
        else:
            monkeypatch.setattr(api_server, "START_SECONDS", 300)
        server.status = 503
        await asyncio.sleep(api_server.POLL_SECONDS)  # the last answer is still taken as true until then
        waiting = asyncio.create_task(api.wait_until_up(log))
        while len(server.paths) < 5:
            assert not waiting.done()
            await asyncio.sleep(0.01)
        server.status = 403
        await waiting

    run(outage())
    assert log == ["Waiting: Airflow's API server does not answer, and the task cannot resume without it."]
    assert set(server.paths) == {"/airflow/execution/health"}


def test_a_triggerer_that_has_never_reached_it_does_not_wait(server):
    run(api_server.ApiServer().wait_until_up(log := ListLog()))
    assert (log, server.paths) == ([], [])
