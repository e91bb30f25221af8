"""Where an API server is and how to log in to it, kept fresh without blocking the event loop."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from airflow_zernel.backends.kubernetes.api.proxies import proxy_for
from airflow_zernel.core.errors import Refused

# How long a token or a certificate is used before its source is asked whether it has a newer one.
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
    """Keeps the current login, and renews it in a thread when it is old, was rejected or could not connect."""

    def __init__(self, credentials: ApiCredentials) -> None:
        self._credentials = credentials
        self._lock = asyncio.Lock()
        self._configuration: Any = None
        self._loaded_at = 0.0
        self._login: ApiLogin | None = None
        self._is_in_doubt = False
        self._tls: tuple[object, ssl.SSLContext] | None = None  # what it was made from, and the context

    async def current(self) -> ApiLogin:
        async with self._lock:
            if self._login is None or self._is_in_doubt or time.monotonic() - self._login.made > TOKEN_AGE:
                self._login = await asyncio.to_thread(self._renew)
                self._is_in_doubt = False
            return self._login

    def reject(self, login: ApiLogin) -> None:
        """Load the credentials again, but only once for all the requests that failed with this login."""
        if login is self._login:
            self._login = None

    def doubt(self, login: ApiLogin) -> None:
        """Look for newer certificates. A server that refuses an old one may just close the connection."""
        self._is_in_doubt |= login is self._login

    def _renew(self) -> ApiLogin:
        if self._login is None:
            self._load()
        elif self._is_in_doubt and time.monotonic() - self._loaded_at > TOKEN_AGE:  # It may run an exec plugin.
            with suppress(Refused):
                self._load()
        configuration = self._configuration
        try:
            headers = {each["key"]: each["value"] for each in configuration.auth_settings().values() if each["value"]}
            options: dict[str, Any] = {"proxy": proxy_for(configuration)}
            if configuration.host.startswith("https"):
                options.update(ssl=self._tls_context(), server_hostname=configuration.tls_server_name)
        except OSError as error:
            raise Refused(f"A certificate, key or token of the Kubernetes connection cannot be read: {error}") from None
        return ApiLogin(configuration.host, headers, options)

    def _load(self) -> None:
        self._loaded_at = time.monotonic()
        self._configuration = self._credentials.load()

    def _tls_context(self) -> ssl.SSLContext:
        """Connections are pooled by context, so it is kept until one of its files changes."""
        configuration = self._configuration
        try:
            files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
            source = (configuration.verify_ssl, [Path(name).read_bytes() for name in files if name])
            if not self._tls or self._tls[0] != source:
                self._tls = source, _new_tls_context(configuration)
        except OSError:
            if not self._tls:  # Otherwise a renewal is half written, and the next look finds it whole.
                raise
        return self._tls[1]


def _new_tls_context(configuration: Any) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Many clusters' own CAs lack extensions that it demands.
    if not configuration.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    return context
