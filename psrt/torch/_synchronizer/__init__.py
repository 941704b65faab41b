"""The one object that decides what a model sends and when, and its saved state."""
