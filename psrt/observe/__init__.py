"""Traces, the status of a live job, and metrics."""
