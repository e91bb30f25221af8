"""Talk to an API server: requests, shared watches and log streams."""
