"""Where an API server is and how to log in to it, kept fresh without blocking the event loop."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from requests.utils import should_bypass_proxies

from airflow_zernel.core.errors import Refused

# How long a token is used before its source is asked whether it has a newer one.
TOKEN_AGE = 60


@dataclass(frozen=True)
class ApiCredentials:
    """How to get the address of one cluster and a login to it."""

    key: str  # equal for two of them only if they log in to the same cluster in the same way
    load: Callable[[], Any] = field(compare=False)  # gives a `kubernetes.client.Configuration`, and may block


@dataclass(frozen=True)
class ApiLogin:
    """What each request needs: the server, the token and the TLS settings."""

    server: str
    headers: dict[str, str] = field(repr=False)
    options: dict[str, Any] = field(repr=False)  # of an aiohttp request
    made: float = field(default_factory=time.monotonic)


class LoginCache:
    """Keeps the current login, and renews it in a thread when it is old or was rejected."""

    def __init__(self, credentials: ApiCredentials) -> None:
        self._credentials = credentials
        self._lock = asyncio.Lock()
        self._configuration: Any = None
        self._login: ApiLogin | None = None

    async def current(self) -> ApiLogin:
        async with self._lock:
            if self._login is None or time.monotonic() - self._login.made > TOKEN_AGE:
                self._login = await asyncio.to_thread(self._renew, self._login)
            return self._login

    def reject(self, login: ApiLogin) -> None:
        """Load the credentials again, but only once for all the requests that failed with this login."""
        if login is self._login:
            self._login = None

    def _renew(self, old: ApiLogin | None) -> ApiLogin:
        if old is None:
            self._configuration = self._credentials.load()
        configuration = self._configuration
        try:
            headers = {each["key"]: each["value"] for each in configuration.auth_settings().values() if each["value"]}
            # Connections are pooled by TLS context, so it is kept for as long as it works.
            return ApiLogin(configuration.host, headers, old.options if old else _options(configuration))
        except OSError as error:
            raise Refused(f"A certificate, key or token of the Kubernetes connection cannot be read: {error}") from None


def _options(configuration: Any) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if configuration.proxy and not should_bypass_proxies(configuration.host, configuration.no_proxy or ""):
        options["proxy"] = configuration.proxy
    if configuration.host.startswith("https"):
        context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' own CAs lack extensions that it demands.
        if not configuration.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if configuration.cert_file:
            context.load_cert_chain(configuration.cert_file, configuration.key_file)
        options.update(ssl=context, server_hostname=configuration.tls_server_name)
    return options
