"""What is made from Airflow's connections and Variables: backends, stores and secrets."""
