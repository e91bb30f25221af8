"""Triggers wait for room in the triggerer's log socket. This one is a real socket, which the test reads."""

import asyncio
import socket

import structlog
from airflow.sdk._shared.logging.structlog import LoggerFactory, NamedBytesLogger

from airflow_zernel.bridge import logpipe

ENTRY, WRITERS = b"x" * 1000, 2000


def test_many_writers_never_fill_it_and_keep_their_order(monkeypatch):
    ours, theirs = socket.socketpair()
    for end in (ours, theirs):
        end.setblocking(False)  # so that a write which would block the loop raises
    monkeypatch.setattr(structlog, "get_config", lambda: {"logger_factory": LoggerFactory(NamedBytesLogger, ours)})
    order = []

    async def write(number):
        await logpipe.room()
        ours.send(ENTRY)
        order.append(number)

    async def read():
        left = WRITERS * len(ENTRY)
        while left:
            left -= len(await asyncio.get_running_loop().sock_recv(theirs, 4096))

    async def run():
        await asyncio.wait_for(asyncio.gather(*map(write, range(WRITERS)), read()), 60)

    with ours, theirs:
        asyncio.run(run())
    assert order == list(range(WRITERS))
