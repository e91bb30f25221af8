"""`@task.zernel_train`."""
