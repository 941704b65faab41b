"""Random streams, as functions of (seed, tensor, kept steps, sender). Kernels add the position."""

# Machines send under their worker ids.
SERVER, EVERYONE = -1, -2
