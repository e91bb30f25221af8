"""Know a job's checkpoints: which are whole, which to resume from, and how to keep one safe."""
