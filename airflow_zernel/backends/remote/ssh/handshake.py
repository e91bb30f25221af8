"""One try at logging in to a host: which host keys to trust, which keys to offer, and why it failed."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Callable
from typing import Any

import asyncssh

from airflow_zernel.backends.remote.ssh.login import Login, parse_known_hosts
from airflow_zernel.backends.remote.ssh.sshconfig import SSHConfig
from airflow_zernel.core.errors import Refused, Unreachable

KEEPALIVE_SECONDS = 3
KEEPALIVES_MISSED = 3
HANDSHAKE_SECONDS = 60


class Handshake(asyncssh.SSHClient):
    """One attempt to log in. It remembers enough to explain a failure."""

    def __init__(
        self,
        config: SSHConfig,
        login: Login,
        tunnel: asyncssh.SSHClientConnection | None,
        on_answer: Callable[[], None],
    ) -> None:
        self._config, self._login, self._tunnel = config, login, tunnel
        self._answered, self._on_answer = asyncio.Event(), on_answer
        self._has_entry = False
        self._offered: asyncssh.SSHKey | None = None

    async def run(self) -> asyncssh.SSHClientConnection:
        options = await asyncio.to_thread(self._options)
        connecting = asyncio.create_task(self._connect(options))
        connecting.add_done_callback(lambda _: self._answered.set())
        try:
            # Give up on a dead host soon, but give a busy one time.
            await asyncio.wait_for(self._answered.wait(), self._login.timeout)
            return await asyncio.wait_for(connecting, HANDSHAKE_SECONDS)
        finally:
            connecting.cancel()

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._answered.set()
        self._on_answer()

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        """asyncssh calls this only for a key that is not trusted."""
        self._offered = key
        return self._has_entry and self._login.allow_host_key_change

    def explain(self, error: Exception) -> Refused | Unreachable:
        if isinstance(error, asyncssh.PermissionDenied):
            return Refused(
                f"authentication failed for {self._config.user}. Check the login, and the key or password, in "
                f"{self._login.source}."
            )
        if isinstance(error, asyncssh.HostKeyNotVerifiable):
            return Refused(self._explain_host_key(error))
        if isinstance(error, asyncssh.KeyExchangeFailed):
            return Refused(f"{error.reason}. Check {self._login.known_hosts_name}, and the connection's algorithms.")
        if isinstance(error, asyncssh.ChannelOpenError):
            kind = Refused if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED else Unreachable
            return kind(f"the jump host does not forward to it: {error.reason}")
        if isinstance(error, socket.gaierror):
            kind = Unreachable if error.errno == socket.EAI_AGAIN else Refused
            return kind(f"the name {self._config.host} does not resolve: {error.strerror}.")
        if isinstance(error, FileNotFoundError | PermissionError) and error.filename:
            return Refused(f"{error.filename}, which ~/.ssh/config names, cannot be used: {error.strerror}.")
        if isinstance(error, ConnectionRefusedError):
            return Unreachable(f"nothing listens on port {self._config.port}")
        return Unreachable("it does not answer" if isinstance(error, OSError | asyncio.TimeoutError) else str(error))

    async def _connect(self, options: dict[str, Any]) -> asyncssh.SSHClientConnection:
        if self._login.key or self._login.look_for_keys:
            return await asyncssh.connect(**options)
        # asyncssh uses an agent only together with the keys in ~/.ssh.
        agent, keys = asyncssh.SSHAgentClient(os.environ.get("SSH_AUTH_SOCK", "")), None
        try:
            with contextlib.suppress(ValueError):  # there is no agent
                keys = await agent.get_keys()
            return await asyncssh.connect(**options, client_keys=keys or None, agent_path=None)
        finally:
            agent.close()

    def _options(self) -> dict[str, Any]:
        """Return asyncssh's options. This blocks, since it reads files and decrypts keys."""
        login = self._login
        return {
            **self._config.destination,
            **self._keys(),
            **json.loads(login.algorithms),
            "client_factory": lambda: self,
            "tunnel": self._tunnel or (),
            "known_hosts": self._trusted_keys() if login.check_host_key else None,
            "password": login.password,
            "passphrase": login.passphrase,
            "keepalive_interval": KEEPALIVE_SECONDS,
            "keepalive_count_max": KEEPALIVES_MISSED,
            "agent_forwarding": False,
            "x11_forwarding": False,
        }

    def _keys(self) -> dict[str, Any]:
        login = self._login
        if login.key:
            return {
                "client_keys": [login.client_key()],
                "client_certs": [],
                "agent_identities": None,
                "agent_path": None,
            }
        return self._config.keys(login.passphrase) if login.look_for_keys else {"client_certs": []}

    def _trusted_keys(self) -> Callable[[str, str, int | None], tuple[Any, ...]]:
        text = self._config.known_hosts() if self._login.known_hosts is None else self._login.known_hosts
        entries, pinned = parse_known_hosts(text), self._login.pinned_keys()

        def match(host: str, address: str, port: int | None) -> tuple[Any, ...]:
            keys, authorities, revoked = entries.match(host, address, port)[:3]
            self._has_entry = bool(keys or pinned)
            return [*pinned, *keys], authorities, revoked

        return match

    def _explain_host_key(self, error: asyncssh.HostKeyNotVerifiable) -> str:
        if self._offered is None:
            return f"{error.reason}."
        login, fingerprint = self._login, self._offered.get_fingerprint()
        entry = f"{self._config.known_as} {b' '.join(self._offered.export_public_key().split()[:2]).decode()}"
        if not self._has_entry:
            return f"its host key is unknown. If {fingerprint} is right, add this to {login.known_hosts_name}: {entry}"
        source = "the connection's host_key" if login.host_key else login.known_hosts_name
        return (
            f"its host key has changed, and differs from {source}. If the host was reinstalled and {fingerprint} "
            f"is right, replace its line in {login.known_hosts_name} with: {entry}"
        )
