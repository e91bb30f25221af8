"""The sensors that a DAG file imports."""
