"""The operators that a DAG file imports. What they run on a worker is in `worker/`."""
