"""Attaching to DistributedDataParallel."""
