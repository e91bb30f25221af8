"""Every use of Airflow's internals, and the registry of targets. The rest of Airflow's side uses only public names."""
