"""How to log in to a host, read from the fields of a stock `ssh` connection."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import asyncssh
from asyncssh.encryption import get_default_encryption_algs, get_encryption_algs
from asyncssh.kex import get_default_kex_algs
from asyncssh.mac import get_default_mac_algs
from asyncssh.public_key import get_default_certificate_algs, get_default_public_key_algs
from pydantic import AliasChoices, ConfigDict, Field

from airflow_zernel.core.errors import BadSpec, Refused
from airflow_zernel.core.model import Model, Seconds


class Extras(Model):
    """The extras of an `ssh` connection that we use. A connection may have others, for other operators."""

    model_config = ConfigDict(extra="ignore")

    key_file: str | None = None
    private_key: Any = None  # these three are not validated, since an error would quote them
    private_key_passphrase: Any = None
    passphrase: Any = None
    host_key: str | None = None
    known_hosts: str | None = None
    no_host_key_check: bool = Field(
        default=False, validation_alias=AliasChoices("no_host_key_check", "ignore_hostkey_verification")
    )
    allow_host_key_change: bool = False
    look_for_keys: bool = True
    compress: bool = False
    conn_timeout: Seconds = 10
    ciphers: list[str] = Field(default_factory=list)
    disabled_algorithms: dict[str, list[str]] = Field(default_factory=dict)


@dataclass(frozen=True)
class Login:
    """The user, keys and trusted hosts for an SSH login. Equal logins share connections.

    It holds the content of files, not their paths, so that a changed key makes a new login.
    """

    source: str = field(compare=False)  # where a user would change it
    user: str | None
    port: int | None
    password: str | None = field(repr=False)
    key: str | None = field(repr=False)
    passphrase: str | None = field(repr=False)
    certificate: str | None
    look_for_keys: bool
    known_hosts: str | None  # None for OpenSSH's own files
    known_hosts_name: str
    host_key: str | None
    check_host_key: bool
    allow_host_key_change: bool
    timeout: float
    algorithms: str  # asyncssh's options, as JSON

    def client_key(self) -> Any:
        assert self.key
        key = _private_key(self.key, self.passphrase)
        return (key, asyncssh.import_certificate(self.certificate)) if self.certificate else key

    def pinned_keys(self) -> list[asyncssh.SSHKey]:
        if not self.host_key:
            return []
        return [asyncssh.import_public_key(self.host_key if " " in self.host_key else f"ssh-rsa {self.host_key}")]

    def warnings(self) -> list[str]:
        if self.check_host_key and not self.allow_host_key_change:
            return []
        extra = "allow_host_key_change" if self.check_host_key else "no_host_key_check"
        return [f"{extra} is set in {self.source}, so a false host could get the job's code and secrets."]

    def for_configured_jump(self) -> Login:
        """As with `ssh`, what is given for a host does not apply to its ProxyJump. A passphrase may open its key."""
        plain = read_login("", extra={})
        return replace(plain, source="~/.ssh/config", passphrase=self.passphrase, timeout=self.timeout)


def read_login(
    conn_id: str,
    *,
    user: str | None = None,
    port: int | None = None,
    password: str | None = None,
    extra: Mapping[str, Any],
    known_hosts: str | None = None,
) -> Login:
    """Read a connection's login, with its files and its key. `known_hosts` is the target's, and wins over its own."""
    try:
        extras = Extras.from_arguments({name: value for name, value in extra.items() if value not in (None, "")})
        key, certificate = _key(extras)
        trusted = known_hosts or extras.known_hosts
        unchecked = extras.no_host_key_check or (trusted or "").lower() == "none"
        if unchecked and extras.host_key:
            raise BadSpec("host_key and no_host_key_check contradict each other: keep one.")
        check = not unchecked or (known_hosts or "none").lower() != "none"
        text, name = _known_hosts(trusted if check else None)
        passphrase = extras.private_key_passphrase or extras.passphrase or (key and password)  # as paramiko has it
        login = Login(
            source=f"the connection {conn_id}",
            user=user or None,
            port=port or None,
            password=password or None,
            key=key,
            passphrase=str(passphrase) if passphrase else None,
            certificate=certificate,
            look_for_keys=extras.look_for_keys,
            known_hosts=text,
            known_hosts_name=name,
            host_key=extras.host_key and extras.host_key.strip(),
            check_host_key=check,
            allow_host_key_change=extras.allow_host_key_change,
            timeout=extras.conn_timeout,
            algorithms=json.dumps(_algorithms(extras)),
        )
        _try_keys(login, extras.key_file or "private_key")
    except (BadSpec, Refused) as error:
        raise Refused(f"Connection {conn_id}: {error}") from None
    return login


@functools.lru_cache(maxsize=32)
def parse_known_hosts(text: str) -> asyncssh.SSHKnownHosts:
    """OpenSSH skips a line that is not an entry, where asyncssh would reject the whole file."""
    entries = re.findall(r"^[ \t]*(?:@cert-authority[ \t]+|@revoked[ \t]+)?[^@\s]\S*[ \t]+\S.*", text, re.MULTILINE)
    return asyncssh.import_known_hosts("\n".join(entries))


@functools.lru_cache(maxsize=32)
def _private_key(text: str, passphrase: str | None) -> asyncssh.SSHKey:
    return asyncssh.import_private_key(text, passphrase)


def _key(extras: Extras) -> tuple[str | None, str | None]:
    if extras.key_file and extras.private_key:
        raise BadSpec("it has both key_file and private_key: keep one.")
    if not extras.key_file:
        return str(extras.private_key) if extras.private_key else None, None
    key, certificate = _read("key_file", extras.key_file), f"{extras.key_file}-cert.pub"
    return key, _read("key_file", certificate) if Path(certificate).expanduser().exists() else None


def _try_keys(login: Login, source: str) -> None:
    try:
        if login.key:
            login.client_key()
    except ValueError as error:
        advice = "It should be a private key with its line breaks, and private_key_passphrase if it is encrypted."
        raise Refused(f"{source} cannot be used ({error}). {advice}") from None
    try:
        login.pinned_keys()
    except ValueError:
        raise Refused("host_key should be a public key, such as 'ssh-ed25519 AAAAC3...'.") from None


def _known_hosts(path_or_text: str | None) -> tuple[str | None, str]:
    if path_or_text is None:
        return None, "~/.ssh/known_hosts"
    if re.search(r"\sAAAA|\n", path_or_text.strip()):
        return path_or_text, "known_hosts"
    return _read("known_hosts", path_or_text), path_or_text


def _read(argument: str, path: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig", "replace")
    except OSError as error:
        shown = "the file" if "PRIVATE KEY" in path else path
        raise Refused(
            f"{argument}: {shown} cannot be read here: {error.strerror}. Workers and triggerers all need the file, "
            f"unless you give its text in {'private_key' if argument == 'key_file' else argument}."
        ) from None


def _algorithms(extras: Extras) -> dict[str, list[str]]:
    """The stock extras name algorithms by paramiko's groups."""
    signatures = get_default_certificate_algs() + get_default_public_key_algs()
    groups = {
        "ciphers": ("encryption_algs", get_default_encryption_algs()),
        "macs": ("mac_algs", get_default_mac_algs()),
        "kex": ("kex_algs", get_default_kex_algs()),
        "keys": ("server_host_key_algs", signatures),
        "pubkeys": ("signature_algs", get_default_public_key_algs()),
    }
    options = {"compression_algs": ["zlib@openssh.com", "zlib", "none"] if extras.compress else ["none"]}
    if extras.ciphers:
        options["encryption_algs"] = [name for name in extras.ciphers if name.encode() in get_encryption_algs()]
    for group, (option, defaults) in groups.items():
        if disabled := extras.disabled_algorithms.get(group):
            offered = options.get(option, [name.decode() for name in defaults])
            options[option] = [name for name in offered if name not in disabled]
    if not all(options.values()):
        raise BadSpec("ciphers and disabled_algorithms leave no algorithm to use.")
    return options
