"""The folder that all processes of one pytest run share, and start-up work done once among them."""

import fcntl
import os
import secrets
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
VARIABLE = "ZERNEL_TEST_WORKSPACE"


def create():
    folder = Path(tempfile.gettempdir()) / f"zernel-test-{secrets.token_hex(3)}"
    folder.mkdir()
    folder.chmod(0o711)  # PostgreSQL runs in it as another user when the tests run as root.
    os.environ[VARIABLE] = str(folder)


def root():
    return Path(os.environ[VARIABLE])


def folder(name):
    path = root() / name
    path.mkdir(mode=0o700, exist_ok=True)
    return path


@contextmanager
def lock(name, shared=False):
    with open(folder("locks") / name, "w") as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def once(name, action):
    """Call `action` in the first process that gets here. The others wait for it, and share its failure."""
    started, done = folder("locks") / f"{name}.started", folder("locks") / f"{name}.done"
    with lock(name):
        if not started.exists():
            started.touch()
            action()
            done.touch()
    assert done.exists(), f"{name} could not be set up: see the first error of this run"


def free_port():
    return free_ports(1)[0]


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]
