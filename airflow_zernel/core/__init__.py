"""The rules of a job, with no knowledge of Airflow or of where it runs."""
