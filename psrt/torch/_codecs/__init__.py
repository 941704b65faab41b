"""Choosing a model's codecs, steering them, and saving their state."""
