"""Make the backend of `targets.local`: a pool whose one host is this machine."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from airflow_zernel.backends.hosts.arguments import LocalArguments
from airflow_zernel.backends.hosts.backend import HostsBackend
from airflow_zernel.backends.hosts.target import PoolTarget
from airflow_zernel.backends.remote.local import LocalRoute
from airflow_zernel.backends.remote.pool import Pool
from airflow_zernel.core.backend import Backend


def local_backend(target: Mapping[str, Any], *, is_stored: bool = False) -> Backend:
    """Make the backend of a user's `targets.local`, or of one that was stored."""
    settings = PoolTarget(**target) if is_stored else LocalArguments.from_arguments(target).resolve()
    return HostsBackend(settings, Pool(["localhost"], lambda _: LocalRoute(), settings.state_dir, [sys.executable]))
