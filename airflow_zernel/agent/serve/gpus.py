"""Which GPUs a host has, and leases on them.

A lease is a socket bound to a name in Linux's abstract namespace. The kernel gives a name to one socket at a time,
whatever the login, and frees it when the last process that inherited the socket is gone. Unlike a lock file, it has
no permissions to get wrong, and no cleaner of /tmp can remove it.

An engine passes no socket into a container, so the ranks in there hold a second name. A card is leased while either
name is held.
"""

from __future__ import annotations

import shutil
import socket
import threading
import time
from typing import NamedTuple

from airflow_zernel.agent.serve.commands import run_command
from airflow_zernel.agent.serve.wire import Declined

# A worker whose machine dies between reserving and starting closes no connection.
RESERVATION_SECONDS = 600
# Waiting tasks all ask the same question, and nvidia-smi is slow.
FRESH_SECONDS = 2
SMI_SECONDS = 25
SMI_WARNING = 14  # its exit code for a corrupted infoROM, with which a card still works

_LEASE = "\0airflow-zernel/gpu/{}"
_INSIDE = f"{_LEASE}/container"


class Gpu(NamedTuple):
    """One card of this host."""

    number: int
    uuid: str | None  # None without nvidia-smi
    busy: bool  # with a compute process

    @property
    def name(self) -> str:
        """Its name in CUDA_VISIBLE_DEVICES. A UUID means the same card however CUDA numbers them."""
        return self.uuid or str(self.number)

    def is_leased(self) -> bool:
        return _is_held(_LEASE.format(self.name)) or _is_held(_INSIDE.format(self.name))


class Lease(NamedTuple):
    """A card, and the socket that keeps others from taking it."""

    gpu: Gpu
    holder: socket.socket


def release(leases: list[Lease]) -> None:
    for lease in leases:
        lease.holder.close()


def hold_from_inside(card: str) -> socket.socket | None:
    return _hold(_INSIDE.format(card))


class Gpus:
    """The cards of this host, and the reservations of jobs that have not started yet."""

    def __init__(self) -> None:
        self._asking, self._reserving = threading.Lock(), threading.RLock()
        self._cards: list[Gpu] | str = []  # or why they are not known
        self._asked = -float("inf")
        self._reserved: dict[str, list[Lease]] = {}

    def count(self, job: str, allowed: list[int] | None) -> dict[str, int]:
        """Count the cards. Those that are reserved for `job` itself count as free."""
        cards = self.cards(allowed, FRESH_SECONDS)
        own = [lease.gpu.name for lease in self._reserved.get(job, [])]
        leased = [gpu for gpu in cards if gpu.name not in own and gpu.is_leased()]
        busy = [gpu for gpu in cards if gpu.busy and gpu not in leased]
        return {"total": len(cards), "leased": len(leased), "busy": len(busy)}

    def reserve(self, job: str, allowed: list[int] | None, count: int) -> bool:
        with self._reserving:
            self.release(job)
            if not (leases := self._take(allowed, count)):
                return False
            self._reserved[job] = leases
        timer = threading.Timer(RESERVATION_SECONDS, self._expire, (job, leases))
        timer.daemon = True
        timer.start()
        return True

    def release(self, job: str) -> None:
        with self._reserving:
            release(self._reserved.pop(job, []))

    def claim(self, job: str, allowed: list[int] | None, count: int) -> list[Lease]:
        """Hand over one node's leases: reserved ones, else any that are free, else none."""
        with self._reserving:
            reserved = self._reserved.get(job, [])
            leases, reserved[:] = reserved[:count], reserved[count:]
            return leases or self._take(allowed, count)

    def cards(self, allowed: list[int] | None, max_age: float = 0) -> list[Gpu]:
        if not shutil.which("nvidia-smi"):
            if allowed is None:
                raise Declined("nvidia-smi is not on the PATH. Install the driver or, over SSH, set gpus=.")
            return [Gpu(number, None, busy=False) for number in allowed]
        cards = self._inventory(max_age)
        if missing := sorted(set(allowed or ()) - {gpu.number for gpu in cards}):
            raise Declined(f"gpus names device {missing[0]}, but nvidia-smi lists {[gpu.number for gpu in cards]}.")
        return [gpu for gpu in cards if allowed is None or gpu.number in allowed]

    def _inventory(self, max_age: float) -> list[Gpu]:
        """A failure is shared too, or each task in turn would wait for an nvidia-smi that hangs."""
        oldest = time.monotonic() - max_age
        with self._asking:
            if self._asked < oldest:
                self._asked = time.monotonic()
                try:
                    self._cards = _list_cards()
                except Declined as error:
                    self._cards, self._asked = str(error), time.monotonic()
            if isinstance(self._cards, str):
                raise Declined(self._cards)
            return self._cards

    def _take(self, allowed: list[int] | None, count: int) -> list[Lease]:
        leases = []
        for gpu in self.cards(allowed):
            if not gpu.busy and (lease := _lease(gpu)):
                leases.append(lease)
                if len(leases) == count:
                    return leases
        release(leases)
        return []

    def _expire(self, job: str, leases: list[Lease]) -> None:
        with self._reserving:
            if self._reserved.get(job) is leases:
                self.release(job)


def _lease(gpu: Gpu) -> Lease | None:
    holder = _hold(_LEASE.format(gpu.name))
    if holder and _is_held(_INSIDE.format(gpu.name)):
        holder.close()
        return None
    return Lease(gpu, holder) if holder else None


def _hold(address: str) -> socket.socket | None:
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        holder.bind(address)
    except OSError:
        holder.close()
        return None
    return holder


def _is_held(address: str) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(address) == 0


def _list_cards() -> list[Gpu]:
    """Warnings come among the rows, and a faulty card has a word in brackets in place of its UUID."""
    cards = [row for row in _query("--query-gpu=index,uuid") if row[0].isdigit() and row[-1].startswith("GPU-")]
    busy = {row[0] for row in _query("--query-compute-apps=gpu_uuid,pid")}
    return [Gpu(int(number), uuid, uuid in busy) for number, uuid in cards]


def _query(query: str) -> list[list[str]]:
    result = run_command(["nvidia-smi", query, "--format=csv,noheader"], SMI_SECONDS)
    if result is None:
        raise Declined("nvidia-smi hangs, which usually means a faulty GPU or driver.")
    if result.code not in (0, SMI_WARNING):
        raise Declined(f"nvidia-smi fails: {result.last_output}")
    return [[field.strip() for field in line.split(",")] for line in result.output.splitlines()]
