"""What operators and triggers need from Airflow while a task runs. No DAG file imports it."""
