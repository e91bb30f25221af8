"""The places where a job can run. A backend reports facts and leaves verdicts to the core."""
