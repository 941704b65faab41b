"""Gradients as autograd and FSDP deliver them, one parameter at a time."""
