"""Paces: first-k, asynchronous and local steps."""
