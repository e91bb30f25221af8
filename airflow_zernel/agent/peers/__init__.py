"""How the nodes of a job find each other, and notice that one has gone or has stalled."""
