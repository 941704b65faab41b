"""Turns a reply's folds into the messages that carry their results."""

from psrt.errors import ProtocolError
from psrt.net.bulk import new_buffer
from psrt.net.messages import Result, Span
from psrt.server.state import Delivery, Reply


def elements_folded(reply: Reply) -> int:
    return sum(
        (fold.run.end - fold.run.first) * fold.layout.chunk_length * len(fold.contributions) for fold in reply.folds
    )


def run_folds(reply: Reply) -> list[Delivery]:
    """Safe on any thread: no two folds write the same chunks. Everyone gets the same bytes."""
    sizes = [fold.layout.down.most_bytes(fold.run.first, fold.run.end) for fold in reply.folds]
    out, offset, spans = new_buffer(sum(sizes)), 0, []
    for fold, most in zip(reply.folds, sizes, strict=True):
        try:
            length = fold.layout.fold(fold.run, fold.contributions, fold.ranks, out[offset : offset + most])
        except ValueError as error:
            raise ProtocolError(f"a payload of {fold.run.name!r} is corrupt: {error}") from None
        spans.append(Span(*fold.span[:4], length, fold.span.whole))
        offset += length
    return [Delivery(reply.ranks, Result(reply.epoch, tuple(spans)), out[:offset])]
