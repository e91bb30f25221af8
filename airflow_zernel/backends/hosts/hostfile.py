"""Read lists of hosts as people write them: with ranges such as `gpu[01-04]`, or in a DeepSpeed or MPI hostfile."""

from __future__ import annotations

import ipaddress
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from airflow_zernel.backends.remote.ssh.address import parse_address
from airflow_zernel.core.errors import BadSpec
from airflow_zernel.core.text import read_text

MAX_HOSTS = 4096
MAX_SLOTS = 128  # a larger number after a colon can only be a port

_RANGE = re.compile(r"\[([0-9, -]+)\]")
_COMMA = re.compile(r",(?![^\[]*\])")
_SLOTS = re.compile(r"\s+(?:slots|max[-_]slots|cpu)\s*=\s*(\S*)", re.IGNORECASE)


def expand_hosts(value: Any) -> list[str]:
    """Return the names in the `hosts` argument, which is a list, or text with commas."""
    items = value.splitlines() if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise ValueError("should be a list of names, or text such as 'gpu1,gpu2'")
    hosts = _HostList()
    for item in items:
        hosts.add(item)
    if not hosts.names:
        raise ValueError("should name at least one host")
    return hosts.names


def read_hostfile(path: Path) -> list[str]:
    hosts = _HostList()
    text = read_text(path, f"hostfile: {path.absolute()}")
    # Not `splitlines`, which would also end a comment at a form feed, and count lines as no editor does.
    for number, line in enumerate(re.split("\r\n?|\n", text), start=1):
        try:
            hosts.add(_without_slots(line.partition("#")[0].strip()), number)
        except ValueError as error:
            raise BadSpec(f"hostfile: {path}, line {number}: {error}.") from None
    if not hosts.names:
        raise BadSpec(f"hostfile: {path} names no host.")
    return hosts.names


class _HostList:
    def __init__(self) -> None:
        self.names: list[str] = []
        self._lines: dict[tuple[str, int], int | None] = {}  # where each machine was named

    def add(self, text: str, line: int | None = None) -> None:
        for name in _names(text):
            if (machine := _machine(name)) in self._lines:
                if earlier := self._lines[machine]:
                    raise ValueError(f"{name} is on line {earlier} already. Name each host once")
                raise ValueError(f"should name each host once, and has {name} twice")
            if len(self.names) == MAX_HOSTS:
                raise ValueError(f"should name at most {MAX_HOSTS} hosts")
            self.names.append(name)
            self._lines[machine] = line


def _without_slots(line: str) -> str:
    for count in _SLOTS.findall(line):
        if not re.fullmatch("0*[1-9][0-9]*", count):
            raise ValueError(f"slots should be 1 or more (got {count!r}). To leave a host out, put # before it")
    return _SLOTS.sub("", line)


def _names(text: str) -> Iterator[str]:
    for pattern in filter(None, map(str.strip, _COMMA.split(text))):
        parts = _RANGE.split(pattern)
        choices = [_numbers(part) if position % 2 else [part] for position, part in enumerate(parts)]
        if math.prod(map(len, choices)) > MAX_HOSTS:
            raise ValueError(f"{pattern!r} should stand for at most {MAX_HOSTS} hosts")
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = re.fullmatch(r" *([0-9]+) *(?:- *([0-9]+) *)?", item)
        if not match or not 0 <= int(match[2] or match[1]) - int(match[1]) < MAX_HOSTS:
            raise ValueError(f"[{ranges}] should count upwards to at most {MAX_HOSTS} hosts, as [01-04] or [1,3-5] do")
        first, last = match[1], match[2] or match[1]
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last) + 1)]
        if numbers[-1] != last:
            raise ValueError(f"[{ranges}] should pad both ends with zeros, as [01-04] does, or neither")
    return numbers


def _machine(name: str) -> tuple[str, int]:
    """Return what two names of one machine have in common. A name that could be a count of GPUs is refused."""
    host, _, port = parse_address(name)
    if host.isdigit():
        raise ValueError(f"{name!r} should be a host, and is only a number. For several, write gpu[1,2] or gpu1,gpu2")
    if port and port != 22 and port <= MAX_SLOTS:
        raise ValueError(
            f"{name} could give a port or, as in MPICH, a number of slots. Leave out ':{port}', and set "
            "gpus_per_node, or the port in the connection"
        )
    return str(ipaddress.IPv6Address(host)) if ":" in host else host.lower(), port or 22
