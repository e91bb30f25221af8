"""Make the backend of `targets.ssh`. Importing this loads the SSH client."""

from __future__ import annotations

from airflow_zernel.backends.hosts.backend import HostsBackend
from airflow_zernel.backends.hosts.target import PoolTarget
from airflow_zernel.backends.remote.pool import Pool
from airflow_zernel.backends.remote.ssh.address import parse_address
from airflow_zernel.backends.remote.ssh.login import Login
from airflow_zernel.backends.remote.ssh.route import SSHRoute
from airflow_zernel.core.backend import Backend


def ssh_backend(target: PoolTarget, login: Login, jump: SSHRoute | None = None) -> Backend:
    assert target.hosts
    pythons = ["python3", target.python, "python"]
    pool = Pool(target.hosts, lambda name: SSHRoute(parse_address(name), login, jump), target.state_dir, pythons)
    return HostsBackend(target, pool, [*login.warnings(), *(jump.login.warnings() if jump else ())])
