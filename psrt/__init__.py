"""A parameter-server runtime for PyTorch whose servers aggregate compressed gradients.

The public API is `psrt.torch` and the names below. Every other module is internal.
"""

from psrt.errors import (
    PeerLostError,
    PeerTimeoutError,
    ProtocolError,
    PsrtError,
    SetupError,
    TensorMismatchError,
)

__version__ = "0.1.0"

__all__ = [
    "PeerLostError",
    "PeerTimeoutError",
    "ProtocolError",
    "PsrtError",
    "SetupError",
    "TensorMismatchError",
    "__version__",
]
