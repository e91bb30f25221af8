"""Jobs on plain machines: SSH hosts, and this one."""

import warnings

from airflow_zernel.backends.hosts.local import local_backend

__all__ = ["local_backend"]

# Importing asyncssh sets these off, and they would land in every task's log.
warnings.filterwarnings("ignore", "DSA is deprecated", module="asyncssh")
