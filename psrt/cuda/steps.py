"""The steps of a batch of rounds. Each takes a few launches, however many tensors the batch has."""

from collections.abc import Sequence
from typing import NamedTuple

from psrt.compression.streams import SERVER
from psrt.cuda import jobs, state
from psrt.cuda.channel import Channel
from psrt.cuda.device import Buffer, Collectives
from psrt.cuda.jobs import DENSE, Job, Launched
from psrt.cuda.shares import DeviceTransfer, Share, spans
from psrt.errors import ProtocolError


class _Rows:
    """A row for each of the machine's ranks, which holds that rank's share of every tensor."""

    def __init__(self, shares: Sequence[Share], wide: bool) -> None:
        self._shares, self.members = shares, range(shares[0].seat.members)
        self._dtypes = ["float32" if wide else share.tensor.dtype for share in shares]
        self._elements = [[share.elements_of(member) for share in shares] for member in self.members]
        self._spans, widths = zip(*(spans(self._sizes(row)) for row in self._elements), strict=True)
        self.width = max(widths)

    def _sizes(self, row: Sequence[slice]) -> list[int]:
        return [DENSE[dtype].payload_bytes(s.stop - s.start) for dtype, s in zip(self._dtypes, row, strict=True)]

    def row(self, rows: Buffer, member: int) -> Buffer:
        return rows.part(member * self.width, self.width)

    def cells(self, row: Buffer, member: int) -> list[Buffer]:
        return [row.part(*span) for span in self._spans[member]]

    def copies(self, verb: str, tensors: Sequence[Buffer], row: Buffer, member: int) -> list[Job]:
        """Encoding fills the row, and decoding empties it."""
        columns = self._shares, self._dtypes, tensors, self._elements[member], self.cells(row, member)
        return [
            Job(verb, DENSE[dtype], share.tensor.dtype, share.tensor.part(tensor, elements), cell)
            for share, dtype, tensor, elements, cell in zip(*columns, strict=True)
        ]


def _reduce_scatter(channel: Channel, collectives: Collectives, shares: Sequence[Share]) -> list[Buffer]:
    stream, rows, sources = channel.stream, _Rows(shares, wide=True), [share.tensor.source for share in shares]
    packed, summed = stream.allocate(rows.width * len(rows.members)), stream.allocate(rows.width)
    jobs.launch(channel, [job for m in rows.members for job in rows.copies("encode", sources, rows.row(packed, m), m)])
    collectives.reduce_scatter(stream, packed, summed)
    return rows.cells(summed, shares[0].seat.position)


def all_gather(channel: Channel, collectives: Collectives, shares: Sequence[Share]) -> None:
    stream, rows, targets = channel.stream, _Rows(shares, wide=False), [share.tensor.target for share in shares]
    own, gathered = stream.allocate(rows.width), stream.allocate(rows.width * len(rows.members))
    jobs.launch(channel, rows.copies("encode", targets, own, shares[0].seat.position))
    collectives.all_gather(stream, own, gathered)
    others = [member for member in rows.members if member != shares[0].seat.position]
    jobs.launch(channel, [job for m in others for job in rows.copies("decode", targets, rows.row(gathered, m), m)])


class Encoded(NamedTuple):
    shares: Sequence[Share]
    launched: Launched
    payloads: Buffer  # those of fixed length that leave the machine


def encode(channel: Channel, collectives: Collectives | None, shares: Sequence[Share]) -> Encoded:
    """Only queues. A share that stays on this machine is exact, and goes straight to its target."""
    for ready in {id(share.tensor.ready): share.tensor.ready for share in shares}.values():
        channel.stream.wait(ready)
    if collectives:
        inputs = [("float32", summed) for summed in _reduce_scatter(channel, collectives, shares)]
    else:
        inputs = [(share.tensor.dtype, share.tensor.source) for share in shares]
    places, room = spans([0 if _stays(share) or _has_gaps(share) else _most_bytes(share) for share in shares])
    payloads, encoders = channel.stream.allocate(room), []
    for share, (dtype, values), place in zip(shares, inputs, places, strict=True):
        payload = share.target if _stays(share) else payloads.part(*place)
        if _has_gaps(share):
            payload = channel.stream.allocate(_most_bytes(share))
        job = share.job(channel, share.seat.machine, "encode", share.layout.up.format, dtype, values, payload)
        if share.run.state and job.length:
            arrays = state.on_device(channel, share.run.state, share.elements, share.layout.length)
            job = job._replace(state=arrays, factors=share.layout.worker_factors(share.run.state))
        encoders.append(job._replace(divisor=share.seat.members if share.operation.tensor.op == "mean" else 1))
    return Encoded(shares, jobs.launch(channel, encoders), payloads)


def _stays(share: Share) -> bool:
    return not share.seat.leaves_machine


def _has_gaps(share: Share) -> bool:
    return share.layout.up.format is not None and jobs.leaves_gaps(share.layout.up.format)


def _most_bytes(share: Share) -> int:
    first, end = share.chunks
    return share.layout.up.most_bytes(first, end) if end > first else 0


def download(channel: Channel, encoded: Encoded, fetch: state.Fetch) -> list[DeviceTransfer]:
    """The channel's stream must follow the encoders."""
    payloads, transfers = channel.download(encoded.payloads), [DeviceTransfer.of(share) for share in encoded.shares]
    with_gaps = {}
    for transfer, job, reports in zip(transfers, encoded.launched.jobs, encoded.launched.read(channel), strict=True):
        share = transfer.device_share
        if share.run.state:
            state.record(share.run.state, job.state, share.elements, fetch)
        if _stays(share):
            transfer.finite = not (share.operation.checks_finite and jobs.flags(reports))
        elif _has_gaps(share):
            with_gaps[transfer] = job, reports
        else:
            start = job.payload.address - encoded.payloads.address
            transfer.payload = payloads[start : start + job.payload.nbytes]
    if with_gaps:
        joined, all_edges = jobs.close_gaps(channel, list(with_gaps.values()))
        payloads = channel.download(joined)
        for transfer, edges in zip(with_gaps, all_edges, strict=True):
            transfer.payload, transfer.edges = payloads, edges
    return transfers


def decode(channel: Channel, transfers: Sequence[DeviceTransfer]) -> None:
    """Returns once the results are in their targets."""
    uploaded, decoders = channel.upload([pieces for transfer in transfers for pieces in transfer.result()]), []
    for transfer, payload, offsets in zip(transfers, uploaded[::2], uploaded[1::2], strict=True):
        share, tensor = transfer.device_share, transfer.device_share.tensor
        job = share.job(channel, SERVER, "decode", share.layout.down.format, tensor.dtype, share.target, payload)
        decoders.append(job._replace(factor=tensor.factor, offsets=offsets if offsets.nbytes else None))
    for transfer, reports in zip(transfers, jobs.launch(channel, decoders).read(channel), strict=True):
        if (flags := jobs.flags(reports)) & jobs.CORRUPT:
            name = transfer.operation.tensor.name
            raise ProtocolError(f"a server sent a corrupt result for {name!r}: an index lies outside its block")
        transfer.finite = not (transfer.operation.checks_finite and flags)
