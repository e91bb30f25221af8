"""Jobs on plain machines: SSH hosts, and this one."""

from airflow_zernel.backends.hosts.local import local_backend

__all__ = ["local_backend"]
