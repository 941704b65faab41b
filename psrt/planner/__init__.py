"""Which tensors to compress, how and where: a model of a step's timeline, and a search on it. Never imports torch."""
