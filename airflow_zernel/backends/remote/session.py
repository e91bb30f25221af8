"""One channel to a host's `serve`, which carries the requests of every job at once."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import json
import shlex
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from airflow_zernel.agent.serve.wire import HEARTBEAT_SECONDS, MARKER, REQUEST_SECONDS, Reply, encode
from airflow_zernel.core.errors import Refused, Unreachable
from airflow_zernel.core.shipping.zipapp import agent_zipapp

MAX_MISSED_HEARTBEATS = 6

# Stores the agent under its digest, unless it is there, and then becomes it.
LOADER = """
import sys
del sys.path[0]
import os, runpy
marker, state, digest, size = sys.argv[1:]
state = os.path.abspath(os.path.expanduser(state))
folder = os.path.join(state, "agents")
path = os.path.join(folder, digest + ".pyz")
try:
    os.makedirs(state, 0o700, exist_ok=True)
    os.makedirs(folder, 0o700, exist_ok=True)
    if not os.path.exists(path) or os.path.getsize(path) != int(size):
        part = os.path.join(folder, "." + os.urandom(8).hex() + ".part")
        with open(part, "wb") as file:
            print("\\n" + marker + "send", flush=True)
            file.write(sys.stdin.buffer.read(int(size)))
        os.replace(part, path)
    os.utime(path)
except OSError as error:
    print("\\n" + marker + "refused state_dir: cannot write to " + state + ": " + error.strerror + ".", flush=True)
    sys.exit(1)
sys.argv = [path, "serve", state]
runpy.run_path(path, run_name="__main__")
"""


class Reader(Protocol):
    """A stream of bytes from a host."""

    async def read(self, n: int) -> bytes: ...


@dataclass(frozen=True)
class Shell:
    """The streams of a `sh` on the host, which reads its commands from standard input."""

    write: Callable[[bytes], None]
    output: Reader
    errors: Reader
    close: Callable[[], Awaitable[None]]


class ChannelClosed(Unreachable):
    """The other end closed the channel. Unlike silence, that is worth a new attempt at once."""

    def __init__(self, message: str = "the connection closed") -> None:
        super().__init__(message)


class Session:
    """One channel to `serve`. A request that is slow fails alone. Only a silent or closed channel ends the session."""

    def __init__(self, shell: Shell) -> None:
        self.disk = ""  # the same for hosts that share their state folder
        self.end: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._shell = shell
        self._buffer = bytearray()
        self._other_output: deque[bytes] = deque(maxlen=5)
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[Reply]] = {}
        self._missed_heartbeats = 0
        self._tasks = [self._start(self._read_errors())]

    async def open(self, pythons: Iterable[str], state_dir: str) -> None:
        agent = await asyncio.to_thread(agent_zipapp)
        self._send(_bootstrap(pythons, [MARKER, state_dir, agent.digest, str(len(agent.content))]).encode())
        word, _, rest = (await self._next_marked_line()).partition(" ")
        if word == "send":
            self._send(agent.content)
            word, _, rest = (await self._next_marked_line()).partition(" ")
        if word != "ready":
            raise Refused(rest)
        self.disk = rest
        self._tasks += [self._start(self._read_replies()), self._start(self._count_heartbeats())]

    async def request(self, op: str, args: dict[str, Any], data: bytes) -> Reply:
        loop, number = asyncio.get_running_loop(), next(self._ids)
        reply: asyncio.Future[Reply] = loop.create_future()
        self._pending[number] = reply

        def time_out() -> None:
            if not reply.done():
                reply.set_exception(Unreachable(f"no answer to {op} in {REQUEST_SECONDS} s. A disk may be hanging."))

        # Not `wait_for`, which before Python 3.12 can swallow a cancellation.
        timer = loop.call_later(REQUEST_SECONDS, time_out)
        try:
            self._send(encode({"id": number, "op": op, "args": args}, data))
            return await reply
        finally:
            timer.cancel()
            del self._pending[number]

    async def aclose(self) -> None:
        self._end(ChannelClosed())
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await self._shell.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task of the session. If it fails or is cancelled, every request hears of it."""

        def on_done(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                self._end(ChannelClosed())
            elif error := task.exception():
                self._end(RuntimeError(f"airflow-zernel failed while it read from a host: {error!r}"))

        task = asyncio.create_task(work)
        task.add_done_callback(on_done)
        return task

    async def _count_heartbeats(self) -> None:
        """It counts, and reads no clock, so a host is not blamed for the time in which this process was frozen."""
        while self._missed_heartbeats < MAX_MISSED_HEARTBEATS:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._missed_heartbeats += 1
        self._end(Unreachable("it does not answer"))

    def _end(self, why: Exception) -> None:
        if not self.end.done():
            self.end.set_result(why)
        for reply in self._pending.values():
            if not reply.done():
                reply.set_exception(type(why)(str(why)))

    async def _read_replies(self) -> None:
        try:
            while True:
                line = await self._line()
                if line.startswith(b'{"id"'):  # a start-up file may have left something printing in the background
                    header = json.loads(line)
                    self._deliver(header, await self._exactly(header["size"]))
        except Unreachable as error:
            self._end(error)
        except (EOFError, OSError, KeyError, ValueError):
            self._end(ChannelClosed())

    def _deliver(self, header: dict[str, Any], data: bytes) -> None:
        if (reply := self._pending.get(header["id"])) and not reply.done():
            if "error" in header:
                reply.set_exception(Refused(header["error"]))
            elif "stalled" in header:
                reply.set_exception(Unreachable(header["stalled"]))
            else:
                reply.set_result(Reply(header["result"], data))

    def _send(self, data: bytes) -> None:
        try:
            self._shell.write(data)
        except OSError:
            self._end(ChannelClosed())

    async def _read_errors(self) -> None:
        """Standard error has to be read, or it would fill up and stall the channel."""
        with contextlib.suppress(Unreachable):
            while text := await self._shell.errors.read(4096):
                self._other_output.extend(text.splitlines())

    async def _next_marked_line(self) -> str:
        try:
            while not (line := await self._line()).startswith(MARKER.encode()):
                self._other_output.extend(line.splitlines() if line.strip() else [])
        except EOFError:
            await asyncio.wait(self._tasks, timeout=2)
            said = " / ".join(line.decode(errors="replace").strip() for line in self._other_output)
            raise Refused(f"its shell ended before the agent started. It printed: {said[-600:] or 'nothing'}") from None
        return line.decode(errors="replace").removeprefix(MARKER).strip()

    async def _line(self) -> bytes:
        searched = 0
        while (end := self._buffer.find(b"\n", searched)) < 0:
            searched = len(self._buffer)
            await self._fill()
        return await self._exactly(end + 1)

    async def _exactly(self, size: int) -> bytes:
        while len(self._buffer) < size:
            await self._fill()
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data

    async def _fill(self) -> None:
        if not (data := await self._shell.output.read(2**16)):
            raise EOFError
        self._buffer += data
        self._missed_heartbeats = 0


def _bootstrap(pythons: Iterable[str], arguments: list[str]) -> str:
    """One compound command, so that `sh` has read all of it before Python takes over standard input."""
    candidates = list(dict.fromkeys(pythons))
    words = [f'"$HOME"/{shlex.quote(name[2:])}' if name.startswith("~/") else shlex.quote(name) for name in candidates]
    refusal = f"{MARKER}refused python: there is no Python 3.8 or later (tried {', '.join(candidates)})."
    return f"""{{
for python in {" ".join(words)}; do
  if "$python" -S -c 'import sys; sys.exit(sys.hexversion < 0x3080000)' </dev/null >/dev/null 2>&1; then
    exec "$python" -c {shlex.join([LOADER, *arguments])}
  fi
done
printf '\\n%s\\n' {shlex.quote(f"{refusal} Name one in python=.")}; exit
}}
"""
