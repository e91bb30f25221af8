"""A real Airflow deployment, and handles on its DAGs, runs and tasks."""
