"""Rounds for tensors in a GPU's memory. Only `gpu` and `collectives` need torch, and only `gpu` and `source` CuPy."""
