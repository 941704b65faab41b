"""QuorumClient a reply's folds into the messages that carry their results."""

from psrt.errors import ProtocolError
from psrt.protocol.messages import Result, Span
from psrt.server.state import Delivery, Reply
from psrt.transport.bulk import new_buffer

# Less work is over sooner than a hand-over to another thread and back. A plain sum takes a quarter of a codec's time.
_POOL_CODED_ELEMENTS, _SUMS_PER_CODED = 1 << 19, 4


def is_large(reply: Reply) -> bool:
    work = 0
    for layout, run, _, contributions, _ in reply.folds:
        work += (
            (run.end - run.first) * layout.chunk_length * len(contributions) * (_SUMS_PER_CODED if layout.lossy else 1)
        )
    return work >= _POOL_CODED_ELEMENTS * _SUMS_PER_CODED


def run_folds(reply: Reply) -> list[Delivery]:
    """Safe on any thread: no two folds write the same chunks. Everyone gets the same bytes."""
    sizes = [fold.layout.down.most_bytes(fold.run.first, fold.run.end) for fold in reply.folds]
    out, offset, spans = new_buffer(sum(sizes)), 0, []
    for fold, most in zip(reply.folds, sizes, strict=True):
        try:
            length = fold.layout.fold(fold.run, fold.contributions, fold.ranks, out[offset : offset + most])
        except ValueError as error:
            raise ProtocolError(f"a payload of {fold.run.name!r} is corrupt: {error}") from None
        name, round, first, end, _, whole = fold.span
        spans.append(Span(name, round, first, end, length, whole))
        offset += length
    return [Delivery(reply.ranks, Result(reply.epoch, tuple(spans)), out[:offset])]
