"""A worker's flow control as a state machine: which chunks go to which server next."""

import collections
import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from psrt.compression.direction import Direction
from psrt.errors import ProtocolError
from psrt.protocol.messages import Grant, Held, Needs, Offer, Push, Result, Span, Stable
from psrt.transport import chunk_sets
from psrt.worker.placement import Placement
from psrt.worker.retention import Kept, Retention
from psrt.worker.transfer import Transfer
from psrt.worker.tuning import Tuner


class Part(NamedTuple):
    """Consecutive chunks of a transfer, and their place in a message's payload."""

    transfer: Transfer
    first: int
    end: int
    start_byte: int
    end_byte: int

    def split(self, count: int, direction: Direction) -> list["Part"]:
        """Into at most `count` parts of about one size."""
        if direction.framed:
            return [self]
        cuts = [*range(self.first, self.end, -(-(self.end - self.first) // count)), self.end]
        offsets = [self.start_byte + direction.most_bytes(self.first, cut) for cut in cuts]
        return [Part(self.transfer, cuts[i], cuts[i + 1], offsets[i], offsets[i + 1]) for i in range(len(cuts) - 1)]


class Partition(NamedTuple):
    server: int
    push: Push
    parts: list[Part]  # those with a payload


@dataclass(eq=False, slots=True)
class _Segment:
    """Queued chunks of one transfer for one server."""

    transfer: Transfer
    chunks: int
    gives: bool

    def offer(self, first: int, end: int) -> Offer:
        operation = self.transfer.operation
        rate, scale = operation.units
        return Offer(operation.packed, operation.round, operation.step or 0, first, end, self.gives, rate, scale)


@dataclass(eq=False)
class _Lane:
    server: int
    share: float
    in_flight_bytes: int = 0
    queue: list[tuple[int, int, _Segment]] = field(default_factory=list)
    granted: collections.deque[_Segment] = field(default_factory=collections.deque)
    unannounced: list[_Segment] = field(default_factory=list)
    retention: Retention = field(default_factory=Retention)
    recovering: bool = False  # nothing is pushed until the server resumes
    has_pushed: bool = False  # since the last call of `confirmations`


class Exchange:
    def __init__(self, placement: Placement, tuner: Tuner, epoch: int, machine: int) -> None:
        self._tuner = tuner
        self._transfers: dict[str, tuple[Transfer, list[_Segment]]] = {}
        self._arrival = itertools.count()
        self._lay_lanes(placement, epoch, machine)

    def _lay_lanes(self, placement: Placement, epoch: int, machine: int) -> None:
        self._placement, self._epoch = placement, epoch
        self._lanes = [_Lane(server, share) for server, share in enumerate(placement.shares)]
        # Machines start at different servers, or all would crowd the first one's link.
        turn = machine % len(self._lanes)
        self._sending_order = self._lanes[turn:] + self._lanes[:turn]

    @property
    def settled(self) -> bool:
        """No other machine can still need anything from this worker."""
        return not any(lane.recovering or lane.retention for lane in self._lanes)

    def submit(self, transfer: Transfer) -> None:
        """The share must not be empty, and no other round of its name may be under way."""
        self._transfers[transfer.operation.tensor.name] = transfer, []
        self._place(transfer, chunk_sets.span(*transfer.share))

    def _place(self, transfer: Transfer, chunks: int) -> None:
        layout, transfer.unanswered = transfer.operation.layout, {}
        for server, first, end in self._placement.stripes(
            transfer.operation.tensor.owner, layout.chunks, layout.placement_bytes
        ):
            if stripe := chunks & chunk_sets.span(first, end):
                transfer.unanswered[server] = stripe
                self._queue(self._lanes[server], transfer, stripe & ~transfer.in_flight)

    def _queue(self, lane: _Lane, transfer: Transfer, chunks: int) -> None:
        operation, given = transfer.operation, chunks & chunk_sets.span(*transfer.gives)
        for part, gives in ((given, True), (chunks ^ given, False)):
            if part:
                segment = _Segment(transfer, part, gives)
                self._transfers[operation.tensor.name][1].append(segment)
                heapq.heappush(lane.queue, (-operation.priority, next(self._arrival), segment))
                lane.unannounced.append(segment)

    def recover(
        self, placement: Placement, epoch: int, machine: int, afresh: bool = False
    ) -> Iterator[tuple[int, Held | Needs, memoryview | None]]:
        """Begins an epoch, and gives what each server must be told. `afresh` if every machine has every result."""
        held = [] if afresh else [kept for lane in self._lanes for kept in lane.retention.everything()]
        if afresh:
            self._transfers.clear()
        self._lay_lanes(placement, epoch, machine)
        self._tuner.share_among(sum(map(bool, placement.shares)))
        for whole in held:
            for server, kept in whole.by_server(placement):
                self._lanes[server].retention.inherited.append(kept)
        needs: list[list[Span]] = [[] for _ in self._lanes]
        for name, (transfer, segments) in self._transfers.items():
            segments.clear()
            self._place(transfer, sum(transfer.unanswered.values()))
            for server, chunks in transfer.unanswered.items():
                needs[server] += [
                    Span(name, transfer.operation.round, *run) for run in chunk_sets.runs(chunks & transfer.in_flight)
                ]
        for lane, spans in zip(self._lanes, needs, strict=True):
            lane.recovering = True
            for message, payload in lane.retention.held_messages(epoch):
                yield lane.server, message, payload
            yield lane.server, Needs(epoch, len(lane.retention.inherited), tuple(spans)), None

    def _resume(self, lane: _Lane) -> None:
        """Nobody holds the result of what is still in flight, so it is pushed again."""
        lane.recovering, lane.in_flight_bytes = False, 0
        for transfer, _ in self._transfers.values():
            lost = transfer.in_flight & transfer.unanswered.get(lane.server, 0)
            transfer.in_flight ^= lost
            self._queue(lane, transfer, lost)

    def confirmations(self) -> Iterator[tuple[int, Push]]:
        """Pushes confirm results and results report what is stable, so a quiet lane has to ask."""
        for lane in self._lanes:
            if lane.retention and not (lane.recovering or lane.has_pushed):
                yield lane.server, Push(self._epoch, (), (), lane.retention.received)
            lane.has_pushed = False

    def on_stable(self, server: int, message: Stable) -> None:
        if message.epoch == self._epoch:
            self._lanes[server].retention.release(message.stable)

    def partitions(self) -> Iterator[Partition]:
        """What may be sent now, a server at a time."""
        lanes = [lane for lane in self._sending_order if (lane.queue or lane.granted) and not lane.recovering]
        while lanes:
            sending = []
            for lane in lanes:
                if partition := self._next_partition(lane):
                    yield partition
                    if lane.queue or lane.granted:
                        sending.append(lane)
            lanes = sending

    def _next_segment(self, lane: _Lane) -> _Segment | None:
        while lane.granted and not lane.granted[0].chunks:
            lane.granted.popleft()
        while lane.queue and not lane.queue[0][2].chunks:
            heapq.heappop(lane.queue)
        if lane.granted:
            return lane.granted[0]
        has_room = lane.in_flight_bytes < self._tuner.window_bytes * lane.share
        return lane.queue[0][2] if lane.queue and has_room else None

    def _next_partition(self, lane: _Lane) -> Partition | None:
        limit = self._tuner.partition_bytes
        pushed: list[Offer] = []
        parts: list[Part] = []
        size = payload_bytes = 0
        while segment := self._next_segment(lane):
            transfer, layout = segment.transfer, segment.transfer.operation.layout
            first, end = chunk_sets.first_run(segment.chunks)
            if (end - first) * layout.chunk_bytes > limit:
                # Cutting at multiples of a power of two lets the runs of differently tuned senders nest.
                stride = 1 << max(1, limit // layout.chunk_bytes).bit_length() - 1
                end = first - first % stride + stride
            length = layout.payload_bytes(first, end)
            if pushed and size + length > limit:
                break
            chunks = chunk_sets.span(first, end)
            segment.chunks ^= chunks
            transfer.in_flight |= chunks
            lane.in_flight_bytes += length
            size += length + len(transfer.operation.packed)
            pushed.append(segment.offer(first, end))
            if segment.gives:
                start, payload_bytes = payload_bytes, payload_bytes + layout.up.most_bytes(first, end)
                parts.append(Part(transfer, first, end, start, payload_bytes))
        announced: tuple[Offer, ...] = ()
        if segment is None and lane.unannounced:
            announced = tuple(
                waiting.offer(first, end)
                for waiting in lane.unannounced
                if waiting.chunks
                for first, end in chunk_sets.runs(waiting.chunks)
            )
            lane.unannounced = []
        if not pushed and not announced:
            return None
        lane.has_pushed = True
        return Partition(lane.server, Push(self._epoch, tuple(pushed), announced, lane.retention.received), parts)

    def _current(self, span: Span) -> tuple[Transfer, list[_Segment]] | None:
        """None for a repeat from a round that is over."""
        entry = self._transfers.get(span.name)
        if entry is None or entry[0].operation.round != span.round:
            return None
        if not 0 <= span.first < span.end <= entry[0].operation.layout.chunks:
            raise ProtocolError(f"{span.name!r} has no chunks {span.first} to {span.end}")
        return entry

    def on_grant(self, server: int, grant: Grant) -> None:
        for span in grant.spans if grant.epoch == self._epoch else ():
            if entry := self._current(span):
                for segment in entry[1]:
                    if chunks := segment.chunks & chunk_sets.span(span.first, span.end):
                        segment.chunks ^= chunks
                        self._lanes[server].granted.append(_Segment(entry[0], chunks, segment.gives))

    def on_result(
        self, server: int, result: Result, payload: memoryview, now: float
    ) -> tuple[list[Part], list[Transfer]]:
        """The parts of the payload to decode, and the transfers that are complete after that."""
        lane = self._lanes[server]
        if result.epoch != self._epoch or not lane.retention.is_new(result):
            return [], []
        parts, complete, kept = [], [], []
        offset = delivered = 0
        for span in result.spans:
            name, _, first, end, length, whole = span
            start, offset = offset, offset + length
            if not (entry := self._current(span)):
                continue
            transfer, operation, chunks = entry[0], entry[0].operation, chunk_sets.span(first, end)
            if transfer.in_flight & transfer.unanswered.get(server, 0) & chunks != chunks:
                continue
            transfer.in_flight ^= chunks
            transfer.whole &= whole
            delivered += operation.layout.payload_bytes(first, end)
            kept.append(Kept(operation.packed, operation.step or 0, operation.layout, span, payload[start:offset]))
            if length and whole and first < transfer.wants[1] and transfer.wants[0] < end:
                parts.append(Part(transfer, first, end, start, offset))
            transfer.unanswered[server] ^= chunks
            if not transfer.unanswered[server]:
                del transfer.unanswered[server]
                if not transfer.unanswered:
                    del self._transfers[name]
                    complete.append(transfer)
        lane.in_flight_bytes -= delivered
        if not lane.recovering:
            self._tuner.delivered(delivered, any(other.queue for other in self._lanes), now)
        if lane.retention.keep(result, kept):
            self._resume(lane)
        return parts, complete

    def awaited_servers(self, name: str) -> tuple[int, ...]:
        entry = self._transfers.get(name)
        return tuple(entry[0].unanswered) if entry else ()
