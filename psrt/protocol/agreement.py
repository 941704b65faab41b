"""The error for ranks that disagree about a tensor."""

from psrt.errors import ProtocolError, PsrtError, TensorMismatchError
from psrt.protocol import wire
from psrt.protocol.messages import Abort, TensorSpec


def _describe(tensor: TensorSpec, step: int, steps_differ: bool) -> str:
    words = f"the {tensor.op} of {tensor.dtype} with shape {list(tensor.shape)}"
    if tensor.label:
        words = tensor.label if tensor.op == "copy" else f"{words} ({tensor.label})"
    if tensor.codec != "none":
        words += f", compressed with {tensor.codec}"
    if tensor.ranks:
        words += f", among ranks {list(tensor.ranks)}"
    return f"{words}, at step {step}" if steps_differ else words


def mismatch(one: tuple[int, TensorSpec, int], other: tuple[int, TensorSpec, int]) -> TensorMismatchError:
    """Each side is (rank, tensor, kept steps)."""
    sides = [
        f"rank {rank} submitted {_describe(tensor, step, one[2] != other[2])}"
        for rank, tensor, step in sorted((one, other))
    ]
    return TensorMismatchError(f"ranks disagree about {one[1].name!r}: {sides[0]}, but {sides[1]}")


def native_error(kind: str, text: str, sides: list[tuple[int, bytes, int]]) -> PsrtError:
    """What the native module raises. It knows the ranks' tensors only as bytes."""
    if not sides:
        return wire.error_from(Abort(kind, text))
    try:
        return mismatch(*((rank, wire.unpack_tensor(tensor), step) for rank, tensor, step in sides))
    except ProtocolError as error:
        return error
