"""Where a job's lines go: to the task's log, and to an object store."""
