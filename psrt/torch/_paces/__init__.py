"""Local steps, first k of n, and asynchronous training."""
