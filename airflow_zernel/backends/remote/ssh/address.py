"""A host's name, as in `user@host:port`."""

from __future__ import annotations

import ipaddress
import re
from typing import NamedTuple

_ADDRESS = re.compile(
    r"(?:(?P<user>[^\s:/]+)@)?"
    r"(?:\[(?P<bracketed>[^\]]+)\]|(?P<name>\w[\w.-]*)|(?P<bare>[^@\[\]]*:[^@\[\]]*:[^@\[\]]*))"
    r"(?::(?P<port>[0-9]+))?",
    re.ASCII,
)


class Address(NamedTuple):
    """A host, with the user and the port if its name gives them."""

    host: str
    user: str | None = None
    port: int | None = None


def parse_address(text: str) -> Address:
    match = _ADDRESS.fullmatch(text)
    if not match or (not match["name"] and not _is_ipv6(match["bracketed"] or match["bare"])):
        raise ValueError(f"{text!r} should be a host, such as gpu1, gpu[01-04], ann@gpu1:2222 or [fd00::1]:2222")
    port = int(match["port"]) if match["port"] else None
    if port is not None and not 0 < port < 2**16:
        raise ValueError(f"{text!r} should have a port from 1 to 65535")
    return Address(match["name"] or match["bracketed"] or match["bare"], match["user"], port)


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
