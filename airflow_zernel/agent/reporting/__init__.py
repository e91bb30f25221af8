"""What a node tells Airflow: its output, with secrets hidden, its progress and its status."""
