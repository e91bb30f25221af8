"""Credentials, read from the stock connection types."""
