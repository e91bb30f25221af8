"""The `after-setup` command. It reports the environment that `setup` left, and then becomes the launcher."""

from __future__ import annotations

import os
import signal
import socket
import sys
from typing import NoReturn

from airflow_zernel.agent.channel import Channel


def hand_over(channel_fd: int, other_fd: int, *, has_exit_trap: bool) -> NoReturn:
    os.close(other_fd)
    os.set_inheritable(channel_fd, False)
    agent = Channel(socket.socket(fileno=channel_fd))
    env = {name: value for name, value in os.environ.items() if "__zernel_" not in name}  # which `set -a` exports
    agent.send({"env": env, "pid": os.getpid(), "has_exit_trap": has_exit_trap})
    if not (launch := agent.receive()):
        os._exit(1)
    for stream in (1, 2):
        os.dup2(agent.fds[0], stream)
    os.close(agent.fds[0])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # which Python ignores
        signal.signal(number, signal.SIG_DFL)
    try:
        os.chdir(launch["cwd"])
        os.execvpe(launch["command"][0], launch["command"], launch["env"])
    except OSError as error:
        sys.exit(f"cannot run {launch['command'][0]} in {launch['cwd']}: {error}")
