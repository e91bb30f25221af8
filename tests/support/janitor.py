"""A process that ends a run's daemons when pytest ends, even if pytest was killed."""

import subprocess
import sys

from tests.support import database, workspace
from tests.support.daemons import Daemon


def start():
    """Start the janitor. It cleans up when its standard input closes."""
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, stdin=subprocess.PIPE, cwd=workspace.CHECKOUT, start_new_session=True)


def main():
    sys.stdin.read()
    for daemon in Daemon.all():
        if not daemon.name.endswith("postgres"):
            daemon.kill()
    for server in Daemon.all():
        database.stop(server)


if __name__ == "__main__":
    main()
