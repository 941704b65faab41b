"""Turns a reply's folds into the messages that carry their results."""

from psrt.errors import ProtocolError
from psrt.net.bulk import Payload, new_buffer
from psrt.net.messages import Result
from psrt.server.state import Reply

Delivery = tuple[int, Result, Payload | None]


def elements_folded(reply: Reply) -> int:
    return sum(
        (fold.run.end - fold.run.first) * fold.layout.chunk_length * len(fold.contributions) for fold in reply.folds
    )


def run_folds(reply: Reply) -> list[Delivery]:
    """Safe on any thread: no two folds write the same chunks. Everyone gets the same bytes."""
    spans = tuple(fold.span for fold in reply.folds)
    deliveries: list[Delivery] = []
    if reply.wanting:
        out, offset = new_buffer(sum(span.payload_bytes for span in spans)), 0
        for fold in reply.folds:
            end = offset + fold.span.payload_bytes
            try:
                fold.layout.fold(fold.run, fold.contributions, fold.ranks, fold.residual, out[offset:end])
            except ValueError as error:
                raise ProtocolError(f"a payload of {fold.run.name!r} is corrupt: {error}") from None
            offset = end
        result, payload = Result(reply.epoch, spans), Payload(out)
        deliveries += [(rank, result, payload) for rank in reply.wanting]
    if reply.others:
        receipt = Result(reply.epoch, tuple(span._replace(payload_bytes=0) for span in spans))
        deliveries += [(rank, receipt, None) for rank in reply.others]
    return deliveries
