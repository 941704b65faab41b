"""Attaching to an optimizer."""
