"""Log in to a host."""
