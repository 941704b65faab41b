"""Rounds and aggregation."""
