"""The triggers, whose class paths and keywords Airflow stores, and their wait conditions."""
