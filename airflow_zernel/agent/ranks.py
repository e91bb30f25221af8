"""The agent's end of a private socket, to which each shim, and `training` inside each script, connects."""

from __future__ import annotations

import functools
import os
import re
import select
import shutil
import signal
import socket
import tempfile
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from airflow_zernel.agent.channel import Channel
from airflow_zernel.agent.reporting.output import OutputReader

if TYPE_CHECKING:
    from collections.abc import Callable

    from airflow_zernel.agent.checkpoints.keeper import CheckpointTracker
    from airflow_zernel.agent.ending import StopSignal
    from airflow_zernel.agent.plan import Plan
    from airflow_zernel.agent.protocol import Exit
    from airflow_zernel.agent.reporting.journal import Journal
    from airflow_zernel.agent.reporting.progress import Progress

MAX_SOCKET_PATH = 100
# A failing rank often drops its connections before it has printed why. Stopping it at its peers' echo would lose that.
ECHO_DELAY, ECHO_LINES = 5.0, 30


@dataclass
class Rank:
    number: int | None  # None for a command that starts several ranks itself
    shim: Channel
    output: OutputReader
    code: int | None = None
    told: bool = False
    clear: bool = False  # whatever it started has ended too


class Ranks:
    def __init__(
        self, plan: Plan, node: int, journal: Journal, progress: Progress, tracker: CheckpointTracker, stop: StopSignal
    ) -> None:
        self.all: list[Rank] = []
        self._ended: list[Rank] = []
        self._node, self._journal, self._progress, self._stop = node, journal, progress, stop
        self._tracker, self._echoes = tracker, [re.compile(echo) for echo in plan.echoes]
        self._folder = os.path.abspath(plan.folder)
        self._callers = select.poll()
        self._is_accepting = False
        self._socket_folder: str | None = None
        self._threads: list[threading.Thread] = []
        self._admission = threading.Lock()

    def listen(self, order: Callable[[int | None], dict[str, Any]], held_fds: list[int]) -> str:
        """Return the socket's path. `order` says what a rank of a given number runs."""
        fits = len(os.fsencode(self._folder)) < MAX_SOCKET_PATH - 25
        self._socket_folder = tempfile.mkdtemp(prefix="zernel-", dir=self._folder if fits else "/tmp")
        path = os.path.join(self._socket_folder, "socket")
        server = socket.socket(socket.AF_UNIX)
        server.bind(path)
        server.listen(128)
        self._callers.register(server, select.POLLIN)
        threading.Thread(target=self._accept, args=(server, order, held_fds), daemon=True).start()
        return path

    def succeeded(self, expected: int) -> bool:
        return sum(rank.code == 0 and not rank.told for rank in self._ended) >= expected

    def are_clear(self) -> bool:
        return all(rank.clear for rank in self.all)

    def signal(self, number: int) -> None:
        with self._admission:
            for rank in self.all:
                rank.shim.send({"signal": number})

    def exits(self) -> list[Exit]:
        failed = [(rank, rank.code) for rank in list(self._ended) if rank.code]
        return [{"rank": r.number, "code": code, "told": r.told, "tail": r.output.tail()} for r, code in failed]

    def finished(self) -> list[int]:
        return [rank.number for rank in list(self._ended) if rank.number is not None and not (rank.code or rank.told)]

    def catch_up(self, timeout: float = 2) -> None:
        """Wait for the reports of scripts that have ended: only the shims' connections are left then."""
        limit = time.monotonic() + timeout
        while time.monotonic() < limit and (
            self._callers.poll(0) or self._is_accepting or sum(t.is_alive() for t in self._threads) > len(self.all)
        ):
            time.sleep(0.005)

    def drain(self) -> None:
        """Wait for their last words, once they are dead."""
        for rank in self.all:
            rank.output.drain()
        for thread in list(self._threads):
            thread.join(timeout=5)
        if self._socket_folder:
            shutil.rmtree(self._socket_folder, ignore_errors=True)

    def _accept(self, server: socket.socket, *how: Any) -> None:
        waiting = select.poll()
        waiting.register(server, select.POLLIN)
        while waiting.poll():
            self._is_accepting = True
            thread = threading.Thread(target=self._serve, args=(Channel(server.accept()[0]), *how), daemon=True)
            thread.start()
            self._threads = [*(other for other in self._threads if other.is_alive()), thread]
            self._is_accepting = False

    def _serve(self, channel: Channel, order: Callable[[int | None], dict[str, Any]], held_fds: list[int]) -> None:
        with channel.socket:
            while message := channel.receive():
                if message["type"] == "checkpoint":
                    self._tracker.declared(message["declaration"])
                    continue
                if message["type"] == "report":
                    self._progress.told(message)
                    continue
                number = None if message["rank"] is None else int(message["rank"])
                tag = f"node {self._node}" if number is None else f"rank {number}"
                saw = functools.partial(self._progress.saw, number)
                rank = Rank(number, channel, OutputReader(channel.fds.pop(), tag, self._journal, saw))
                with self._admission:
                    if self._stop.ending:
                        return
                    channel.send(order(number), held_fds)
                    self.all.append(rank)
                self._follow(rank, tag)

    def _follow(self, rank: Rank, tag: str) -> None:
        while message := rank.shim.receive():
            if message["type"] == "exit":
                self._end(rank, tag, message["code"], message["told"])
            elif message["type"] == "clear":
                rank.clear = True
            elif message["type"] == "signalled":
                self._stop.set("signalled", f"Something on the node told {tag} to stop.")
            elif message["type"] == "unstartable":
                rank.clear = True
                self._stop.set("bad_spec", f"command: cannot run {message['error']}")
            self._stop.wake()
        if rank.code is None and not rank.clear:  # the shim was killed, and the script dies with it
            self._end(rank, tag, -signal.SIGKILL, told=self._stop.ending is not None)
        rank.clear = True

    def _end(self, rank: Rank, tag: str, code: int, told: bool) -> None:
        rank.output.catch_up(timeout=0.5 if code else 2)  # so that its last words come before ours
        rank.code, rank.told = code, told
        self._ended.append(rank)
        if code:
            tail = rank.output.tail()
            is_echo = any(echo.search(line) for echo in self._echoes for line in tail[-ECHO_LINES:])
            details = ("rank_failed", tag.capitalize(), code, tail, rank.number)
            ringing = threading.Timer(ECHO_DELAY if is_echo else 0, self._stop.set_for_exit, details)
            ringing.daemon = True
            ringing.start()
