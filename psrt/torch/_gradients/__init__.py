"""The one path for gradients, under every way to attach to a model."""
