"""What a DAG can do with a connection, besides training."""
