"""The `@task.zernel_train` decorator."""
