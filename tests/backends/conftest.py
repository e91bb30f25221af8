import asyncio
import contextlib
import json
import secrets
import threading

import pytest

from airflow_zernel import targets
from airflow_zernel.backends.hosts import local_backend
from airflow_zernel.bridge.connections.pools import pool_backend
from airflow_zernel.core.errors import ZernelError
from tests.support.accounts import Account, Sshd
from tests.support.driving import Driver


@pytest.fixture
def drive():
    """Makes a driver of a backend. What it started is killed when the test ends."""
    loop, drivers = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()

    def make(backend):
        drivers.append(Driver(backend, loop))
        return drivers[-1]

    yield make
    for driver in drivers:
        for record in driver.started:
            with contextlib.suppress(ZernelError):
                driver.remove(record)
    for driver in drivers:
        driver.close()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def local(drive, state):
    return drive(local_backend(targets.local(state_dir=state)))


@pytest.fixture
def connection(monkeypatch):
    """Defines an Airflow connection, and returns its id."""

    def define(**fields):
        conn_id = f"ssh_{secrets.token_hex(4)}"
        monkeypatch.setenv(f"AIRFLOW_CONN_{conn_id.upper()}", json.dumps({"conn_type": "ssh", **fields}))
        return conn_id

    return define


@pytest.fixture
def state_dir():
    """On the hosts. Tests that run at the same time must not see each other's."""
    return f"~/states/{secrets.token_hex(4)}"


@pytest.fixture
def pool(new_account, new_sshd, drive, hosts, connection, state_dir):
    """Makes a driver for the test bed's hosts. `login` changes fields of the connection, and the rest the target.

    It names the accounts and sshds only so that they outlast its jobs.
    """

    def make(login=None, **target):
        conn_id = connection(**{**hosts.connection(), **(login or {})})
        defaults = {"hosts": hosts.names[:3], "python": hosts.python, "state_dir": state_dir}
        return drive(pool_backend(conn_id, targets.ssh(conn_id, **{**defaults, **target})))

    return make


@pytest.fixture
def new_account(hosts):
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(contextlib.closing(Account(hosts, **options)))


@pytest.fixture
def account(new_account):
    return new_account()


@pytest.fixture
def new_sshd(hosts):
    with contextlib.ExitStack() as stack:
        yield lambda host, *settings: stack.enter_context(contextlib.closing(Sshd(hosts, host, *settings)))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Keeps the developer's own ~/.ssh out of reach."""
    (tmp_path / "home/.ssh").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def gpu1(pool, hosts):
    """Makes a driver for one host, whose connection has these extras in place of the usual key."""

    def make(login=None, target=None, **extra):
        fields = {"extra": {"known_hosts": str(hosts.known_hosts), **extra}, **(login or {})}
        return pool(fields, **{"hosts": "gpu1", **(target or {})})

    return make
