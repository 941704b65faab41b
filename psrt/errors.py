"""The errors that psrt raises."""

OUTAGE_HINT = ". A longer PS_HEARTBEAT_TIMEOUT rides out an outage of the network"


class PsrtError(RuntimeError):
    """Base of every psrt error."""


class SetupError(PsrtError, ValueError):
    """A variable, spec string, address or count is wrong, or the job could not start."""


class PeerLostError(PsrtError):
    """A process of the job died, failed, became unreachable, or left while others still needed it."""


class PeerTimeoutError(PsrtError, TimeoutError):
    """A live peer kept the others waiting for longer than `PSRT_TIMEOUT`."""


class TensorMismatchError(PsrtError):
    """Ranks submitted different shapes, dtypes, operations or codecs under one name."""


class ProtocolError(PsrtError):
    """A peer sent something that the wire protocol does not allow."""


class ObjectExistsError(PsrtError):
    """Objects cannot be changed, and this name has one."""


class ObjectLostError(PeerLostError):
    """A server that held part of the object has gone."""


class ObjectLimitError(PsrtError):
    """There is no room for another object."""


def lack_of_resources(error: MemoryError | OSError) -> str:
    """A thread that cannot start, for want of address space, is an OSError."""
    return "ran out of memory" if isinstance(error, MemoryError) else f"ran out of memory or another resource ({error})"
