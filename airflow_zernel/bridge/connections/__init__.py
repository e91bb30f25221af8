"""Makes backends and secrets from Airflow's connections and Variables."""
