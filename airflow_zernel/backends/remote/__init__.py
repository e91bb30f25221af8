"""Reach machines and keep files there: sessions, SSH, the record store, and the upload of code."""
