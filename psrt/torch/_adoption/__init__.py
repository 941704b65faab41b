"""Attaching to models, optimizers and loss scalers that a script or a framework builds without psrt."""
