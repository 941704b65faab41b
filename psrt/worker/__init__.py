"""The engine that carries a rank's tensors to the servers and back. It does not import torch."""
