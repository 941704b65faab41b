"""A model's tensors: their names, their codecs, and the codecs' state."""
