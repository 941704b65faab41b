"""A parameter-server runtime for PyTorch whose servers aggregate compressed gradients.

The public API is `psrt.torch`, `psrt.objects`, `psrt.codecs` and the names below. All else is internal.
"""

from psrt._exec import attach
from psrt.errors import (
    ObjectExistsError,
    ObjectLimitError,
    ObjectLostError,
    PeerLostError,
    PeerTimeoutError,
    ProtocolError,
    PsrtError,
    SetupError,
    TensorMismatchError,
)

__version__ = "0.1.0"

__all__ = [
    "ObjectExistsError",
    "ObjectLimitError",
    "ObjectLostError",
    "PeerLostError",
    "PeerTimeoutError",
    "ProtocolError",
    "PsrtError",
    "SetupError",
    "TensorMismatchError",
    "__version__",
    "attach",
]
