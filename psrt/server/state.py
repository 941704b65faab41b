"""The server as a state machine: pushes in; folds and grants out."""

import functools
import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from psrt.compression.codec import RESIDUAL
from psrt.compression.layout import FETCH, STORE, Contribution, Layout, Run, layout_of
from psrt.compression.state import RoundState, Snapshot, StateStore
from psrt.config import MAX_PARTITION_BYTES, MAX_WINDOW_BYTES
from psrt.errors import ProtocolError, TensorMismatchError
from psrt.protocol import wire
from psrt.protocol.agreement import mismatch
from psrt.protocol.messages import Grant, Held, Message, Needs, Offer, Push, Result, Span, Stable, TensorSpec
from psrt.protocol.topology import Topology
from psrt.server.receipts import Receipts
from psrt.server.recovery import Recovery
from psrt.server.round import Piece, Round
from psrt.transport import chunk_sets

GRANT_BYTES = 4 << 20
MAX_OPEN_ROUNDS = 1 << 18
_REMEMBERED_NAMES = 1 << 17  # how far back a repeated push is recognised


class PushEvent(NamedTuple):
    rank: int
    push: Message  # or a part of the recovery
    payload: memoryview


class Fold(NamedTuple):
    layout: Layout
    run: Run
    span: Span
    contributions: list[Contribution]  # in rank order
    ranks: int


class Reply(NamedTuple):
    """Run the folds, and deliver their joined payloads to `ranks`."""

    epoch: int
    folds: list[Fold]
    ranks: tuple[int, ...]


class Delivery(NamedTuple):
    """Pass it through `ServerState.address`, and send what that gives."""

    ranks: tuple[int, ...]
    result: Result
    payload: memoryview


class Send(NamedTuple):
    rank: int
    message: Message


Action = Reply | Delivery | Send
_Replies = dict[tuple[int, ...], list[Fold]]


class ServerState:
    def __init__(self, topology: Topology, epoch: int, grant_bytes: int = GRANT_BYTES) -> None:
        self._grant_bytes = grant_bytes
        self._states = StateStore()
        self.begin_epoch(topology, epoch, ())

    def begin_epoch(self, topology: Topology, epoch: int, ranks: Iterable[int], chunks_move: bool = False) -> None:
        """Forgets every round: `ranks` will say what they hold and lack. No earlier fold may still be running."""
        self._topology, self._epoch = topology, epoch
        self._recovery, self._receipts = Recovery(ranks), Receipts()
        self._described = functools.lru_cache(maxsize=4096)(self._describe)
        self._granted_bytes = 0
        self._open: dict[str, Round] = {}
        self._closed: OrderedDict[str, tuple[int, int]] = OrderedDict()  # round, and its folded chunks
        self.held_bytes = [0] * topology.size  # by rank: pushed, and waiting for other machines
        self._held_chunks = [0] * topology.size
        self._queued_chunks: dict[int, int] = {}  # by rank: announced, and not yet pushed
        if chunks_move:
            self._states = StateStore()

    def address(self, delivery: Delivery) -> list[tuple[int, Result]]:
        if delivery.result.epoch != self._epoch:
            return []
        return list(zip(delivery.ranks, self._receipts.stamp(delivery.result, delivery.ranks), strict=True))

    @property
    def idle(self) -> bool:
        return not (self._open or self._queued_chunks or self._granted_bytes or any(self._held_chunks))

    def handle(self, event: PushEvent) -> list[Action]:
        """Raises TensorMismatchError or ProtocolError, after which the job cannot go on."""
        rank, push, payload = event
        if not isinstance(push, (Push, Held, Needs)):
            raise ProtocolError(f"an unexpected {type(push).__name__} message")
        if push.epoch != self._epoch or self._recovery.complete != isinstance(push, Push):
            return []
        if not isinstance(push, Push):
            return self._recover(rank, push, payload)
        self._receipts.confirm(rank, push.received)
        if not (push.pushed or push.announced):
            return [Send(rank, Stable(self._epoch, self._receipts.stable))]
        replies: _Replies = {}
        offset = 0
        for offer in push.pushed:
            tensor, layout = self._check(offer)
            try:
                length = layout.up.measure(payload[offset:], offer.first, offer.end) if offer.gives else 0
            except ValueError as error:
                raise ProtocolError(f"a payload of {tensor.name!r} is corrupt: {error}") from None
            if offset + length > len(payload):
                raise ProtocolError(f"the payload for {tensor.name!r} is too short")
            if current := self._round(rank, offer, tensor, layout):
                try:
                    self._accept(current, rank, offer, payload[offset : offset + length], replies)
                except ValueError:
                    raise ProtocolError(f"a payload of {tensor.name!r} changed after it had arrived") from None
                if not current.pieces:
                    self._close_if_idle(current)
            offset += length
        if offset != len(payload):
            raise ProtocolError("a payload is longer than its chunks")
        if self.held_bytes[rank] > MAX_WINDOW_BYTES + 2 * MAX_PARTITION_BYTES + self._grant_bytes:
            raise ProtocolError("more bytes are in flight than any window allows")
        for offer in push.announced:
            if current := self._round(rank, offer, *self._check(offer)):
                self._note(current, rank, offer)
                self._close_if_idle(current)
        actions: list[Action] = [Reply(self._epoch, folds, ranks) for ranks, folds in replies.items()]
        return actions + self._grants() if self._queued_chunks else actions

    def _recover(self, rank: int, message: Held | Needs, payload: memoryview) -> list[Action]:
        if isinstance(message, Needs):
            self._recovery.need(rank, message)
        else:
            span = message.span
            _, layout = self._check(Offer(message.tensor, span.round, message.step, span.first, span.end, True))
            self._recovery.hold(rank, message.number, span, layout, payload)
        if not self._recovery.complete:
            return []
        try:
            answers, self._recovery = list(self._recovery.answers()), Recovery(())
        except ValueError as error:
            raise ProtocolError(f"a held result is corrupt: {error}") from None
        # Every resumption follows every answer, so that it becomes stable only after them.
        found = [Delivery((r,), Result(self._epoch, (span,)), part) for r, parts in answers for span, part in parts]
        return [*found, Delivery(tuple(r for r, _ in answers), Result(self._epoch, (), resumes=True), memoryview(b""))]

    def _describe(self, packed: bytes, step: int) -> tuple[TensorSpec, Layout]:
        tensor = wire.unpack_tensor(packed)
        try:
            self._topology.machines_of(tensor.ranks)
            return tensor, layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec).at(step)
        except ValueError as error:
            raise ProtocolError(f"cannot aggregate {tensor.name!r}: {error}") from None

    def _check(self, offer: Offer) -> tuple[TensorSpec, Layout]:
        tensor, layout = self._described(offer.tensor, offer.step)
        if not 0 <= offer.first < offer.end <= layout.chunks:
            raise ProtocolError(f"{tensor.name!r} has no chunks {offer.first} to {offer.end}")
        if not (math.isfinite(offer.rate) and math.isfinite(offer.scale) and offer.scale):
            raise ProtocolError(
                f"{tensor.name!r} has a learning rate of {offer.rate} and a loss scale of {offer.scale}"
            )
        return tensor, layout

    def _round(self, rank: int, offer: Offer, tensor: TensorSpec, layout: Layout) -> Round | None:
        """None for a repeat from an earlier round."""
        current = self._open.get(tensor.name) or self._reopen(rank, offer, tensor, layout)
        if current is None or offer.round < current.number:
            return None
        if offer.tensor != current.packed or (offer.step != current.step and offer.round == current.number):
            raise mismatch((current.opener, current.tensor, current.step), (rank, tensor, offer.step))
        if offer.round > current.number or self._topology.machine_of[rank] not in current.machines:
            raise ProtocolError(f"round {offer.round} of {tensor.name!r} is out of turn")
        if current.state and current.units != (offer.rate, offer.scale):
            raise TensorMismatchError(
                f"ranks disagree about {tensor.name!r}: rank {current.opener} has (learning rate, loss scale) "
                f"{tuple(current.units)}, but rank {rank} has {offer.rate, offer.scale}; -1 means not attached"
            )
        return current

    def _reopen(self, rank: int, offer: Offer, tensor: TensorSpec, layout: Layout) -> Round | None:
        last_round, folded = self._closed.get(tensor.name, (-1, 0))
        if offer.round < last_round:
            return None
        if len(self._open) >= MAX_OPEN_ROUNDS:
            raise ProtocolError(f"more than {MAX_OPEN_ROUNDS} tensors are in flight")
        opened = Round(rank, offer, tensor, layout, self._topology.machines_of(tensor.ranks))
        opened.folded = folded if offer.round == last_round else 0
        opened.state = self._state_for(opened)
        self._open[tensor.name] = opened
        return opened

    def _state_for(self, opened: Round) -> RoundState | None:
        tensor, layout = opened.tensor, opened.layout
        if not (layout.codec.server_feedback or layout.moves_state):
            return None
        name, lineage = tensor.owner, f"{tensor.codec} {tensor.label}"
        if tensor.op == FETCH:
            return RoundState(self._states.kept(name, opened.step, lineage), Snapshot())
        if tensor.op == STORE:
            kept = self._states.settled(name, opened.step, lineage)
            kept.arrays.setdefault(RESIDUAL, np.zeros(layout.length, np.float32))
            kept.units = opened.units
            return RoundState(kept, Snapshot())
        if layout.lossy:
            return self._states.begin(name, opened.step, opened.units, {RESIDUAL: layout.length}, lineage)
        return None

    def _close_if_idle(self, current: Round) -> None:
        if current.idle:
            name = current.tensor.name
            del self._open[name]
            self._closed[name] = current.number, current.folded
            self._closed.move_to_end(name)
            if len(self._closed) > _REMEMBERED_NAMES:
                self._closed.popitem(last=False)

    def _note(self, current: Round, rank: int, offer: Offer) -> None:
        seen = current.folded | current.pushed[self._topology.machine_of[rank]]
        unseen = chunk_sets.span(offer.first, offer.end) & ~seen
        self._set_announced(current, rank, current.announced.get(rank, 0) | unseen)

    def _set_announced(self, current: Round, rank: int, chunks: int) -> None:
        before = current.announced.pop(rank, 0)
        queued = self._queued_chunks.pop(rank, 0) + chunks.bit_count() - before.bit_count()
        if chunks:
            current.announced[rank] = chunks
        if queued:
            self._queued_chunks[rank] = queued

    def _accept(self, current: Round, rank: int, offer: Offer, payload: memoryview, replies: _Replies) -> None:
        machine, layout = self._topology.machine_of[rank], current.layout
        if layout.payload_bytes(offer.first, offer.end) > 2 * MAX_PARTITION_BYTES:
            raise ProtocolError(f"a partition of {current.tensor.name!r} is too large")
        offered = chunk_sets.span(offer.first, offer.end)
        fresh = offered & ~(current.folded | current.pushed[machine])
        current.pushed[machine] |= fresh
        if rank in current.announced:
            self._set_announced(current, rank, current.announced[rank] & ~fresh)
        for first, end in ((offer.first, offer.end),) if fresh == offered else chunk_sets.runs(fresh):
            values = payload if offer.gives else None
            if values is not None and fresh != offered:
                values = layout.up.cut(values, offer.first, first, end)
            current.pieces.setdefault(machine, []).append(Piece(rank, first, end, values, end - first))
            self.held_bytes[rank] += layout.payload_bytes(first, end)
            self._held_chunks[rank] += end - first
        if len(current.pieces) == len(current.machines) and (complete := current.complete(fresh)):
            if current.granted:
                self._granted_bytes -= current.payload_bytes(complete & current.granted)
            for first, end, pieces in current.take(complete):
                ranks = tuple([piece.rank for piece in pieces.values()])
                replies.setdefault(ranks, []).append(self._fold(current, first, end, pieces))

    def _fold(self, current: Round, first: int, end: int, pieces: dict[int, Piece]) -> Fold:
        layout, name = current.layout, current.tensor.name
        length = layout.payload_bytes(first, end)
        contributions = []
        for machine, piece in pieces.items():
            self.held_bytes[piece.rank] -= length
            self._held_chunks[piece.rank] -= end - first
            if (values := piece.payload) is not None:
                if piece.first != first or piece.end != end:
                    values = layout.up.cut(values, piece.first, first, end)
                contributions.append(Contribution(values, len(current.machines[machine]), machine))
        run = Run(name, current.step, first, end, current.state, current.units.loss_scale)
        ranks = current.ranks
        # Ranks that are named must all be there. Among everyone, only a broadcast has one that it cannot do without.
        lacks_root = self._topology.absent and current.tensor.op == "copy" and length and not contributions
        span = Span(name, current.number, first, end, 0, ranks >= len(current.tensor.ranks) and not lacks_root)
        return Fold(layout, run, span, contributions, ranks)

    def _grants(self) -> list[Action]:
        """Breaks the deadlock of windows that are full of different chunks.

        A rank with chunks queued and none held here is about to push anyway, and when all ranks push in one
        order the slowest is always such a rank. So grants cost nothing until the orders differ.
        """
        if self._granted_bytes > self._grant_bytes // 2:
            return []
        if not all(self._held_chunks[rank] for rank in self._queued_chunks):
            return []
        spans: dict[int, list[Span]] = {}
        # Chunks that fill a window come first. Granting the rest would overtake the workers' priorities.
        for only_held in (True, False):
            budget = self._grant_bytes if only_held else min(self._grant_bytes, max(1, *self.held_bytes))
            for current in self._open.values():
                if current.announced and self._granted_bytes < budget:
                    promised = current.promised(self._topology.machine_of)
                    chunks = self._afford(current, promised & current.held if only_held else promised, budget)
                    for rank, announced in current.announced.items():
                        for first, end in chunk_sets.runs(chunks & announced):
                            spans.setdefault(rank, []).append(Span(current.tensor.name, current.number, first, end))
            if self._granted_bytes:
                break
        return [Send(rank, Grant(self._epoch, tuple(granted))) for rank, granted in spans.items()]

    def _afford(self, current: Round, promised: int, budget: int) -> int:
        """Takes as many promised chunks as the budget has room for, rounded up."""
        chunks = 0
        for first, end in chunk_sets.runs(promised):
            room = budget - self._granted_bytes
            if room <= 0:
                break
            end = min(end, first + -(-room // current.layout.chunk_bytes))
            chunks |= chunk_sets.span(first, end)
            self._granted_bytes += current.layout.payload_bytes(first, end)
        current.granted |= chunks
        return chunks
