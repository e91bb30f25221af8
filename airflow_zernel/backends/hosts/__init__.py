"""Jobs on a pool of plain machines, over SSH or on this one: placing, GPU leases, preflight and watching."""

from airflow_zernel.backends.hosts.local import local_backend

__all__ = ["local_backend"]
