"""The client, the shared watches and the log follower, against a scripted server that misbehaves on cue."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from kubernetes.client import Configuration

from airflow_zernel.backends.kubernetes.api import informer, logs
from airflow_zernel.backends.kubernetes.api.client import ApiClient, split_lines
from airflow_zernel.backends.kubernetes.api.credentials import ApiCredentials
from airflow_zernel.backends.kubernetes.api.informer import Label, Query, observe
from airflow_zernel.backends.kubernetes.api.logs import LogFollower
from airflow_zernel.backends.kubernetes.api.resources import PODS, PYTORCH_JOBS
from airflow_zernel.core.errors import Conflict, Refused, Unreachable
from tests.support.commands import run_command

QUERY = Query(PODS, "ml", "job", Label("job"))
HANG, BREAK = (lambda: False), object()


def in_a_loop(test):
    def run(monkeypatch, tmp_path):
        asyncio.run(asyncio.wait_for(test(monkeypatch, tmp_path), 120))

    run.__name__ = test.__name__
    return run


class Server:
    """Gives its answers in turn. A list is a stream, whose items may be conditions to wait for, or `BREAK`."""

    def __init__(self, answers):
        self.answers, self.requests, self.logins, self.settings = list(answers), [], 0, {}
        self.credentials = ApiCredentials("scripted", self._load)

    async def handle(self, request):
        self.requests.append(request)
        answer = self.answers.pop(0) if self.answers else [HANG]
        if not isinstance(answer, list):
            return web.json_response(answer) if isinstance(answer, dict) else answer
        response = web.StreamResponse()
        await response.prepare(request)
        for item in answer:
            if item is BREAK:
                request.transport.close()
            elif callable(item):
                await until(item)
            else:
                await response.write(item if isinstance(item, bytes) else json.dumps(item).encode() + b"\n")
        return response

    def _load(self):
        self.logins += 1
        configuration = Configuration(host=self.url, api_key={"authorization": f"Bearer {self.logins}"})
        configuration.api_key["BearerToken"] = f"Bearer {self.logins}"
        for name, value in {"proxy": None, **self.settings}.items():
            setattr(configuration, name, value)
        return configuration


@asynccontextmanager
async def serve(*answers, tls=None):
    server = Server(answers)
    runner = web.ServerRunner(web.Server(server.handle, handler_cancellation=True), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    server.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}"
    client = ApiClient(server.credentials)
    try:
        yield server, client
    finally:
        await client.close()
        await runner.cleanup()


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def refusal(status, message="", **headers):
    return web.json_response({"message": message}, status=status, headers=headers)


def pod(name, version):
    return {"metadata": {"uid": name, "resourceVersion": str(version), "labels": {"job": name[0]}}}


def listing(version, *pods, more=""):
    return {"metadata": {"resourceVersion": str(version), "continue": more}, "items": list(pods)}


@in_a_loop
async def test_a_busy_server_is_asked_again_and_an_expired_token_is_renewed(monkeypatch, tmp_path):
    async with serve(refusal(429, **{"Retry-After": "0"}), refusal(401), {"ok": True}) as (server, client):
        assert await client.get(PODS, "ml", "a") == {"ok": True}
    assert [request.headers["Authorization"] for request in server.requests] == ["Bearer 1", "Bearer 1", "Bearer 2"]


@in_a_loop
async def test_every_kind_of_trouble_is_unreachable(monkeypatch, tmp_path):
    answers = (
        refusal(503, "etcd is down"),
        web.Response(text="<html>Log in</html>"),
        [b"{", BREAK],
        refusal(401),
        refusal(401),
    )
    async with serve(*answers) as (_, client):
        for error, words in [
            (Unreachable, "503: etcd is down"),
            (Unreachable, "not as a Kubernetes"),
            (Unreachable, "does not answer"),
            (Unreachable, "credentials"),
        ]:
            with pytest.raises(error, match=words):
                await client.get(PODS, "ml", "a")


@in_a_loop
async def test_a_lost_race_for_a_quota_does_not_pass_for_an_object_that_exists(monkeypatch, tmp_path):
    raced = 'Operation cannot be fulfilled on resourcequotas "gke-resource-quotas": the object has been modified'
    exists = 'pods "a" already exists'
    async with serve(refusal(409, raced), refusal(409, exists), refusal(409, exists)) as (_, client):
        with pytest.raises(Unreachable, match="gke-resource-quotas"):
            await client.ensure(PODS, "ml", {})
        await client.ensure(PODS, "ml", {})
        with pytest.raises(Conflict):
            await client.create(PODS, "ml", {})


@in_a_loop
async def test_a_proxy_without_a_route_does_not_pass_for_an_object_that_is_gone(monkeypatch, tmp_path):
    lost = [web.Response(status=404, text="404 page not found") for _ in range(3)]
    async with serve(*lost, refusal(404, 'pods "a" not found')) as (_, client):
        for ask in (client.get, client.delete):
            with pytest.raises(Unreachable, match="not as a Kubernetes"):
                await ask(PODS, "ml", "a")
        assert await client.get(PYTORCH_JOBS, "ml", "a") is None  # The same words, for a CRD that is not installed.
        assert await client.get(PODS, "ml", "a") is None


@in_a_loop
async def test_a_list_has_every_page_or_fails(monkeypatch, tmp_path):
    first, empty = listing(1, pod("a1", 1), more="second"), {**listing(1, more="third"), "items": None}
    async with serve(first, refusal(410, "too old"), first, empty, listing(1, pod("b1", 1))) as (server, client):
        with pytest.raises(Unreachable):
            await client.list(PODS, "ml")
        assert await client.list(PODS, "ml") == [pod("a1", 1), pod("b1", 1)]
    assert [request.query.get("continue") for request in server.requests] == [None, "second", None, "second", "third"]


@in_a_loop
async def test_credentials_that_have_never_worked_are_refused_and_read_again(monkeypatch, tmp_path):
    async with serve(refusal(401), refusal(403, 'User "system:anonymous" cannot get resource'), {}) as (server, client):
        with pytest.raises(Refused, match="credentials"):
            await client.get(PODS, "ml", "a")
        await client.get(PODS, "ml", "a")
    assert server.logins == 3


@in_a_loop
async def test_tls_is_verified_under_the_configured_name_and_with_a_client_certificate(monkeypatch, tmp_path):
    key, certificate = str(tmp_path / "key"), str(tmp_path / "certificate")
    names = ("-subj", "/CN=test", "-addext", "subjectAltName=DNS:api.test")
    run_command("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-keyout", key, "-out", certificate, *names)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(certificate, key)
    settings = {"ssl_ca_cert": certificate, "cert_file": certificate, "key_file": key}

    async with serve({"ok": True}, tls=tls) as (server, client):
        server.settings = {**settings, "tls_server_name": "api.test"}
        assert await client.get(PODS, "ml", "a") == {"ok": True}
    async with serve({"ok": True}, tls=tls) as (server, client):
        server.settings = settings
        with pytest.raises(Refused, match="cannot be verified"):
            await client.get(PODS, "ml", "a")


@in_a_loop
async def test_a_proxy_is_used_unless_the_server_is_exempt(monkeypatch, tmp_path):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    async with serve({"by": "proxy"}) as (proxy, _):
        for exempt, by in ((None, "proxy"), ("127.0.0.0/8", "server")):
            async with serve({"by": "server"}) as (server, client):
                server.settings = {"proxy": proxy.url, "no_proxy": exempt}
                assert await client.get(PODS, "ml", "a") == {"by": by}


@in_a_loop
async def test_jobs_share_one_watch_which_resumes_from_a_bookmark_and_lists_again_after_a_410(monkeypatch, tmp_path):
    go = asyncio.Event()
    answers = (
        listing(1, pod("a1", 1), more="next"),
        listing(1, pod("b1", 1)),
        [
            go.is_set,
            {"type": "ADDED", "object": pod("a2", 2)},
            {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "7"}}},
        ],
        [{"type": "ERROR", "object": {"code": 410}}],
        listing(9, pod("a2", 2), pod("b1", 1)),
    )
    async with (
        serve(*answers) as (server, _),
        observe(server.credentials, QUERY, "a", go.set, keep_deleted=True) as a,
        observe(server.credentials, QUERY, "b", go.set) as b,
    ):
        await until(lambda: len(server.requests) == 6)
        assert (list(a.live), a.take_deleted(), list(b.live)) == (["a2"], [pod("a1", 1)], ["b1"])
    assert [request.query.get("resourceVersion") for request in server.requests] == [None, None, "1", "7", None, "9"]


@in_a_loop
async def test_a_silent_watch_is_replaced_and_only_a_lasting_outage_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(informer, "WATCH_SECONDS", 1)
    monkeypatch.setattr(informer, "SILENCE_MARGIN", 0)
    added, outages = {"type": "ADDED", "object": pod("a1", 2)}, []
    answers = (
        listing(1),
        [HANG],
        [added, lambda: view.live, BREAK],
        refusal(503, "down"),
        refusal(503, "down"),
        listing(3, pod("a1", 2)),
    )
    async with (
        serve(*answers) as (server, _),
        observe(server.credentials, QUERY, "a", lambda: outages.append((bool(view.live), view.outage()))) as view,
    ):
        await until(lambda: not server.answers and not view.outage())

    assert [outage for has_pod, outage in outages if outage and not has_pod] == []
    assert sum("503: down" in (outage or "") for _, outage in outages) == 1


@in_a_loop
async def test_a_view_keeps_no_deleted_object_unless_asked_and_then_only_until_it_is_taken(monkeypatch, tmp_path):
    churn = [{"type": change, "object": pod(f"a{n}", n)} for n in range(500) for change in ("ADDED", "DELETED")]
    async with (
        serve(listing(1), churn) as (server, _),
        observe(server.credentials, QUERY, "a", lambda: None) as plain,
        observe(server.credentials, QUERY, "a", lambda: None, keep_deleted=True) as keeping,
    ):
        await until(lambda: len(server.requests) == 3)
        assert [len(view.take_deleted()) for view in (plain, keeping, keeping)] == [0, 500, 0]


@in_a_loop
async def test_a_shared_watch_that_crashes_tells_its_views_and_starts_again_for_the_next(monkeypatch, tmp_path):
    woken = asyncio.Event()
    async with (
        serve({"not": "a list"}, listing(1, pod("a1", 1))) as (server, _),
        observe(server.credentials, QUERY, "a", woken.set) as first,
    ):
        await woken.wait()
        async with observe(server.credentials, QUERY, "a", woken.set) as second:
            await until(lambda: second.is_synced)
            assert (list(second.live), second.outage()) == (["a1"], None)
            with pytest.raises(KeyError):
                first.outage()


def stamped(*lines):
    return b"".join(b"2030-01-02T00:00:0%d.000000000Z %s\n" % line for line in lines)


async def read_all(follower, texts, end_after=None):
    async for batch in follower.lines():
        texts += [line.text for line in batch]
        if end_after in texts:
            follower.end()
    return texts


@in_a_loop
async def test_each_line_of_a_log_comes_once_across_cuts_and_a_stalled_rotation(monkeypatch, tmp_path):
    monkeypatch.setattr(logs, "MIN_IDLE", 0.5)
    long, texts = b"x" * 200_000, []
    answers = (
        [stamped((1, b"a"), (2, b"b")), stamped((2, b"cut in half"))[:-5], lambda: b"b" in texts, BREAK],
        refusal(500, "the kubelet is restarting"),
        [stamped((2, b"b"), (2, b"cut in half"), (3, long)), HANG],
        [b"of a line whose start was rotated away\n", stamped((4, b"d"))],
        [stamped((4, b"d"), (5, b"no newline"))[:-1]],
    )
    async with serve(*answers) as (server, client):
        await read_all(LogFollower(client, "ml", "pod", "main"), texts, end_after=b"d")

    assert texts == [b"a", b"b", b"cut in half", long, b"d", b"no newline"]
    assert server.requests[-1].query["sinceTime"] == "2030-01-02T00:00:04.000000000Z"


@in_a_loop
async def test_the_log_of_an_ended_container_is_given_up_with_the_reason(monkeypatch, tmp_path):
    async with serve(*(refusal(500, "no route to the node") for _ in range(logs.LAST_ATTEMPTS))) as (_, client):
        follower = LogFollower(client, "ml", "pod", "main")
        follower.end()
        assert await read_all(follower, []) == []
    assert "no route to the node" in follower.problem


@in_a_loop
async def test_an_endless_line_is_cut(monkeypatch, tmp_path):
    async def chunks():
        for chunk in (*[b"x" * 100] * 1000, b"x\nnext\n"):
            yield chunk

    assert [len(line) async for lines in split_lines(chunks(), 300) for line in lines] == [300, 4]
