"""Which GPUs a host has, and leases on them.

A lease is a socket bound to a name in Linux's abstract namespace. The kernel gives a name to one socket at a time,
whatever the login, and frees it when the last process that inherited the socket is gone. Unlike a lock file, it has
no permissions to get wrong, and no cleaner of /tmp can remove it.
"""

from __future__ import annotations

import shutil
import socket
import subprocess
import threading
import time
from typing import NamedTuple

from airflow_zernel.agent.serve.wire import Declined

# A worker whose machine dies between reserving and starting closes no connection.
RESERVATION_SECONDS = 600
# Waiting tasks all ask the same question, and nvidia-smi is slow.
FRESH_SECONDS = 2


class Gpu(NamedTuple):
    number: int
    uuid: str | None  # None without nvidia-smi
    busy: bool  # with a compute process

    @property
    def name(self) -> str:
        """As CUDA_VISIBLE_DEVICES takes it. A UUID means the same card however CUDA numbers them."""
        return self.uuid or str(self.number)

    @property
    def address(self) -> str:
        return f"\0airflow-zernel/gpu/{self.name}"

    def is_leased(self) -> bool:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            return probe.connect_ex(self.address) == 0


class Lease(NamedTuple):
    gpu: Gpu
    holder: socket.socket


def release(leases: list[Lease]) -> None:
    for lease in leases:
        lease.holder.close()


class Gpus:
    def __init__(self) -> None:
        self._asking, self._reserving = threading.Lock(), threading.RLock()
        self._cards: list[Gpu] = []
        self._asked = -float("inf")
        self._reserved: dict[str, list[Lease]] = {}

    def count(self, job: str, allowed: list[int] | None) -> dict[str, int]:
        """What is reserved for `job` itself counts as free."""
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
        timer = threading.Timer(RESERVATION_SECONDS, self._lapse, (job, leases))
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
        oldest = time.monotonic() - max_age
        with self._asking:
            if self._asked < oldest:
                asked = time.monotonic()
                self._cards, self._asked = _inventory(), asked
            cards = self._cards
        if missing := sorted(set(allowed or ()) - {gpu.number for gpu in cards}):
            raise Declined(f"gpus names device {missing[0]}, but nvidia-smi lists {[gpu.number for gpu in cards]}.")
        return [gpu for gpu in cards if allowed is None or gpu.number in allowed]

    def _take(self, allowed: list[int] | None, count: int) -> list[Lease]:
        leases = []
        for gpu in self.cards(allowed):
            if not gpu.busy and (lease := _lease(gpu)):
                leases.append(lease)
                if len(leases) == count:
                    return leases
        release(leases)
        return []

    def _lapse(self, job: str, leases: list[Lease]) -> None:
        with self._reserving:
            if self._reserved.get(job) is leases:
                self.release(job)


def _lease(gpu: Gpu) -> Lease | None:
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        holder.bind(gpu.address)
    except OSError:
        holder.close()
        return None
    return Lease(gpu, holder)


def _inventory() -> list[Gpu]:
    cards = _query("--query-gpu=index,uuid")
    busy = {row[0] for row in _query("--query-compute-apps=gpu_uuid,pid")}
    return [Gpu(int(row[0]), row[1], row[1] in busy) for row in cards if row[0].isdigit()]


def _query(question: str) -> list[list[str]]:
    command = ["nvidia-smi", question, "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=25)
    except subprocess.TimeoutExpired:
        raise Declined("nvidia-smi hangs, which usually means a faulty GPU or driver.") from None
    if answer.returncode:
        raise Declined(f"nvidia-smi fails: {' '.join((answer.stdout + answer.stderr).split())[:300]}")
    return [[field.strip() for field in line.split(",")] for line in answer.stdout.splitlines()]
