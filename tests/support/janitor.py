"""A process that ends a run's daemons when pytest ends, even if pytest was killed."""

import signal
import subprocess
import sys

from tests.support import workspace
from tests.support.daemons import Daemon


def start():
    """Start the janitor. It cleans up when its standard input closes."""
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, cwd=workspace.CHECKOUT, start_new_session=True)


def main():
    sys.stdin.read()
    for daemon in Daemon.all():
        if daemon.name != "postgres":
            daemon.kill()
    Daemon("postgres").stop(signal.SIGQUIT)  # Killed, it would leave its shared memory behind.


if __name__ == "__main__":
    main()
