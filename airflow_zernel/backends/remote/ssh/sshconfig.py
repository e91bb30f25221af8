"""What ~/.ssh/config says of a host. asyncssh parses the file, but is stricter than OpenSSH about what it names."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, cast

import asyncssh

from airflow_zernel.backends.remote.ssh.address import Address, parse_address
from airflow_zernel.backends.remote.ssh.login import Login
from airflow_zernel.core.errors import Refused


class SSHConfig:
    """The settings of ~/.ssh/config for one host. Making one reads the file, and may run its `Match exec` commands."""

    def __init__(self, address: Address, login: Login) -> None:
        self.destination: dict[str, Any] = {
            "host": address.host,
            "port": address.port or login.port or (),
            "username": address.user or login.user or (),
        }
        try:
            self._options = asyncssh.SSHClientConnectionOptions(**self.destination, config=(), client_keys=None)
            hops = cast("str | None", self._options.tunnel)
            self.jumps = [parse_address(hop.removeprefix("ssh://")) for hop in hops.split(",")] if hops else []
        except ValueError as error:
            raise Refused(f"~/.ssh/config cannot be used: {error}.") from None
        self.user, self.host, self.port = self._options.username, self._options.host, self._options.port

    @property
    def known_as(self) -> str:
        """The name of its line in known_hosts."""
        return self._options.host_key_alias or (self.host if self.port == 22 else f"[{self.host}]:{self.port}")

    def known_hosts(self) -> str:
        names = self._listed("UserKnownHostsFile") or ["~/.ssh/known_hosts"]
        names += self._listed("GlobalKnownHostsFile") or ["/etc/ssh/ssh_known_hosts"]
        return "\n".join(file.read_text("utf-8-sig", "replace") for file in _readable(names))

    def keys(self, passphrase: str | None) -> dict[str, Any]:
        """Return asyncssh's key options. Like OpenSSH, skip a file that is missing, locked, or only a public key."""
        files, certificates = _readable(self._listed("IdentityFile")), _readable(self._listed("CertificateFile"))
        if not self._listed("IdentityFile"):
            return {"client_certs": certificates}
        keys: list[asyncssh.SSHKeyPair] = []
        for file in files:
            with contextlib.suppress(ValueError):
                keys += asyncssh.load_keypairs([file], passphrase, certificates)
        options = {"client_keys": keys, "client_certs": certificates}
        return options | ({"agent_identities": files} if files and self._options.config.get("IdentitiesOnly") else {})

    def _listed(self, keyword: str) -> list[str]:
        return list(cast("list[str]", self._options.config.get(keyword, [])))


def _readable(names: list[str]) -> list[Path]:
    files = [Path(name).expanduser() for name in names]
    return [file for file in files if os.access(file, os.R_OK) and file.is_file()]
