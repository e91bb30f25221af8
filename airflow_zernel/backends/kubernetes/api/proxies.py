"""Which proxy, if any, stands before an API server. The Kubernetes client's releases each get a part of this wrong."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import yaml

from airflow_zernel.backends.kubernetes.api.resources import Object, dig
from airflow_zernel.core.errors import Refused


def proxy_for(configuration: Any) -> str | None:
    """Return the proxy for a `kubernetes.client.Configuration`, or raise `Refused` if we cannot speak to it."""
    # Releases 34 and 35 read the variable, and then set it to None again.
    exempt = configuration.no_proxy or os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not configuration.proxy or _is_exempt(configuration.host, exempt):
        return None
    proxy: str = configuration.proxy if "://" in configuration.proxy else f"http://{configuration.proxy}"
    scheme = proxy.partition("://")[0].lower()  # The rest may hold a password.
    if scheme not in ("http", "https"):
        raise Refused(
            f"{configuration.host} is to be reached through a {scheme}:// proxy, but SOCKS and other proxies than HTTP "
            "ones are not supported. Change proxy-url in the kubeconfig, or HTTPS_PROXY, HTTP_PROXY or ALL_PROXY in "
            "Airflow's environment. If the server needs no proxy, add it to NO_PROXY."
        )
    return proxy


def kubeconfig_proxy(server: str, content: str | Object | None, paths: str | None, context: str | None) -> str | None:
    """Return the `proxy-url` of the kubeconfig that gave `server`. Up to release 35, the client ignores that field."""
    with suppress(OSError, ValueError, yaml.YAMLError):  # A login from inside a cluster has read no kubeconfig.
        configs = list(_read(content, paths))
        context = context or next(filter(None, (dig(each, "current-context") for each in configs)), None)
        cluster = _named(configs, "cluster", dig(_named(configs, "context", context), "cluster"))
        if str(dig(cluster, "server")).rstrip("/") == server:
            return dig(cluster, "proxy-url") or None
    return None


def _read(content: str | Object | None, paths: str | None) -> Iterator[Any]:
    if content:
        yield yaml.safe_load(content) if isinstance(content, str) else content
        return
    for name in (paths or os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep):
        if (path := Path(name).expanduser()).is_file():
            yield yaml.safe_load(path.read_bytes())


def _named(configs: list[Any], kind: str, name: str | None) -> Any:
    entries = (entry for config in configs for entry in dig(config, f"{kind}s") or ())
    return next((dig(entry, kind) for entry in entries if dig(entry, "name") == name), None)


def _is_exempt(server: str, rules: str) -> bool:
    """`rules` are names, domains, addresses and networks, with commas between them."""
    address, entries = urlsplit(server), [entry.strip().removeprefix("*.") for entry in rules.split(",")]
    for entry in entries:
        with suppress(ValueError):
            if ipaddress.ip_address(address.hostname or "") in ipaddress.ip_network(entry, strict=False):
                return True
    return "*" in entries or bool(proxy_bypass_environment(address.netloc, {"no": ",".join(entries)}))
