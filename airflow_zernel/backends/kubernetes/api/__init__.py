"""Requests to a Kubernetes API server, shared watches, and log streams. It knows nothing of our jobs."""
