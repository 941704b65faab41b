"""Ranks, membership and barriers."""
