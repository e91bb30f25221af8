"""Proxies and certificates, from an Airflow connection to a scripted server on loopback."""

import asyncio
import base64
import json
import shutil
import ssl
from contextlib import aclosing

import kubernetes
import pytest

from airflow_zernel.backends.kubernetes.api import credentials
from airflow_zernel.backends.kubernetes.api.client import ApiClient
from airflow_zernel.backends.kubernetes.api.proxies import kubeconfig_proxy, proxy_for
from airflow_zernel.backends.kubernetes.api.resources import PODS
from airflow_zernel.bridge.connections.clusters import Cluster
from airflow_zernel.core.errors import Refused, Unreachable
from tests.backends.kubernetes.api.test_client import Configuration, serve
from tests.support.commands import run_command

SOCKS = "socks5://ada:s3cret@127.0.0.1:9"
READS_ENVIRONMENT = int(kubernetes.__version__.partition(".")[0]) >= 34


@pytest.fixture(autouse=True)
def _no_proxies_of_this_machine(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def kubeconfig(server, cluster=None, user=None):
    return {
        "current-context": "it",
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {"server": server, **(cluster or {})}}],
        "users": [{"name": "it", "user": user or {"token": "t"}}],
    }


@pytest.fixture
def connect(runner, tmp_path):
    """Write a kubeconfig file, and return a client of a connection that names it."""
    conn_id = runner.add_connection("scripted", "kubernetes", {"kube_config_path": str(tmp_path / "kubeconfig")})
    made = Cluster(conn_id).credentials()

    def write(*arguments, **options):
        (tmp_path / "kubeconfig").write_text(json.dumps(kubeconfig(*arguments, **options)))
        return aclosing(Closing(made))

    return write


class Closing(ApiClient):
    aclose = ApiClient.close


@pytest.mark.parametrize("where", ["kubeconfig", *["environment"] * READS_ENVIRONMENT])
def test_a_socks_proxy_is_refused_by_name_unless_the_server_is_exempt(connect, monkeypatch, where):
    if where == "environment":
        monkeypatch.setenv("HTTP_PROXY", SOCKS)

    async def ask():
        async with (
            serve({"ok": True}) as (server, _),
            connect(server.url, {"proxy-url": SOCKS} if where == "kubeconfig" else {}) as client,
        ):
            return await client.get(PODS, "ml", "a")

    with pytest.raises(Refused, match="socks5:// proxy, but SOCKS") as caught:
        asyncio.run(ask())
    assert "s3cret" not in str(caught.value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert asyncio.run(ask()) == {"ok": True}


def test_a_kubeconfigs_http_proxy_is_used(connect):
    async def ask():
        async with (
            serve({"by": "proxy"}) as (proxy, _),
            serve({"by": "server"}) as (server, _),
            connect(server.url, {"proxy-url": proxy.url}) as client,
        ):
            return await client.get(PODS, "ml", "a")

    assert asyncio.run(ask()) == {"by": "proxy"}


def test_the_proxy_is_that_of_the_chosen_context():
    config = kubeconfig("https://a.test/", {"proxy-url": SOCKS})
    config["contexts"].append({"name": "direct", "context": {"cluster": "direct"}})
    config["clusters"].append({"name": "direct", "cluster": {"server": "https://a.test"}})

    assert kubeconfig_proxy("https://a.test", json.dumps(config), None, None) == SOCKS
    assert kubeconfig_proxy("https://a.test", config, None, "direct") is None
    assert kubeconfig_proxy("https://b.test", config, None, None) is None


@pytest.mark.parametrize(
    ("host", "rules", "is_exempt"),
    [
        ("10.96.0.1:443", "localhost, 10.96.0.0/12", True),
        ("[fd00::1]:443", "fd00::/8", True),
        ("api.corp.test:6443", ".corp.test", True),
        ("api.corp.test:6443", "*.corp.test", True),
        ("api.corp.test:6443", "api.corp.test:6443", True),
        ("api.corp.test", "localhost,*", True),
        ("api.notcorp.test", "corp.test,10.0.0.0/8", False),
        ("11.0.0.1", "10.0.0.0/8", False),
    ],
)
def test_no_proxy_counts_though_the_kubernetes_client_has_dropped_it(monkeypatch, host, rules, is_exempt):
    monkeypatch.setenv("NO_PROXY", rules)
    configuration = Configuration(host=f"https://{host}")
    configuration.proxy, configuration.no_proxy = "proxy.test:3128", None

    assert proxy_for(configuration) == (None if is_exempt else "http://proxy.test:3128")


def make_certificate(folder, name):
    pair = folder / f"{name}.crt", folder / f"{name}.key"
    names = ("-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1")
    run_command("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-out", pair[0], "-keyout", pair[1], *names)
    return pair


def server_tls(own, *trusted):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*own)
    for certificate, _ in trusted:
        tls.verify_mode = ssl.CERT_REQUIRED
        tls.load_verify_locations(certificate)
    return tls


def test_a_certificate_that_is_renewed_on_disk_is_used_once_it_is_whole(connect, monkeypatch, tmp_path):
    monkeypatch.setattr(credentials, "TOKEN_AGE", 0)
    own, old, new = (make_certificate(tmp_path, name) for name in ("server", "old", "new"))
    user = {"client-certificate": str(old[0]), "client-key": str(old[1])}

    async def seen_by_the_server():
        async with (
            serve({}, {}, {}, tls=server_tls(own, old, new)) as (server, _),
            connect(server.url, {"certificate-authority": str(own[0])}, user) as client,
        ):
            await client.get(PODS, "ml", "a")
            for renewed, in_use in zip(new, old, strict=True):
                shutil.copy(renewed, in_use)
                await client.get(PODS, "ml", "a")
            return [request.transport.get_extra_info("peercert")["subject"][0][0][1] for request in server.requests]

    assert asyncio.run(seen_by_the_server()) == ["old", "old", "new"]


def test_a_kubeconfig_is_read_again_when_the_server_hangs_up_on_its_certificate(connect, monkeypatch, tmp_path):
    monkeypatch.setattr(credentials, "TOKEN_AGE", 0)
    own, old, new = (make_certificate(tmp_path, name) for name in ("server", "old", "new"))

    def embedded(pair):
        encoded = (base64.b64encode(path.read_bytes()).decode() for path in pair)
        return dict(zip(("client-certificate-data", "client-key-data"), encoded, strict=True))

    async def ask():
        async with (
            serve({"ok": True}, tls=server_tls(own, new)) as (server, _),
            connect(server.url, {"certificate-authority": str(own[0])}, embedded(old)) as client,
        ):
            with pytest.raises(Unreachable):
                await client.get(PODS, "ml", "a")
            async with connect(server.url, {"certificate-authority": str(own[0])}, embedded(new)):
                return await client.get(PODS, "ml", "a")

    assert asyncio.run(ask()) == {"ok": True}


def test_an_authority_that_is_renewed_on_disk_is_trusted_at_once(connect, tmp_path):
    old, new = (make_certificate(tmp_path, name) for name in ("old", "new"))
    tls = server_tls(old)

    async def ask():
        async with (
            serve({}, {"ok": True}, tls=tls) as (server, _),
            connect(server.url, {"certificate-authority": str(old[0])}) as client,
        ):
            await client.call("GET", "/", headers={"Connection": "close"})
            tls.load_cert_chain(*new)
            shutil.copy(new[0], old[0])
            return await client.get(PODS, "ml", "a")

    assert asyncio.run(ask()) == {"ok": True}
