"""JSON messages over a stream socket, one a line."""

from __future__ import annotations

import array
import contextlib
import json
import socket
import threading
from typing import Any

MAX_MESSAGE_BYTES = 4 * 1024 * 1024
MAX_FDS = 128


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.fds: list[int] = []  # those that came with the messages so far
        self._buffer = b""
        self._sending = threading.RLock()

    def send(self, message: dict[str, Any], fds: list[int] | None = None) -> None:
        """Never raises: whoever receives from a broken channel finds out."""
        data = json.dumps(message).encode() + b"\n"
        with self._sending, contextlib.suppress(OSError):
            if fds:
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))
                data = data[self.socket.sendmsg([data], [rights]) :]
            self.socket.sendall(data)

    def receive(self) -> dict[str, Any] | None:
        """Return None once the other end has closed it or spoken nonsense. Raises only `socket.timeout`."""
        while b"\n" not in self._buffer:
            try:
                data, extras, _, _ = self.socket.recvmsg(65536, socket.CMSG_SPACE(MAX_FDS * 4))
            except socket.timeout:
                raise
            except OSError:
                return None
            if not data or len(self._buffer) > MAX_MESSAGE_BYTES:
                return None
            self._buffer += data
            for _, _, fds in extras:
                self.fds.extend(array.array("i", fds))
        line, _, self._buffer = self._buffer.partition(b"\n")
        try:
            message = json.loads(line)
        except (ValueError, RecursionError):
            return None
        return message if isinstance(message, dict) else None
