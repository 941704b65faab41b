"""One round of one tensor on one server: which machine has pushed or announced which chunks."""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from psrt.compression.layout import Layout
from psrt.compression.state import RoundState, Units
from psrt.protocol.messages import Offer, TensorSpec
from psrt.transport import chunk_sets


@dataclass(eq=False, slots=True)
class Piece:
    """Consecutive chunks that one rank pushed."""

    rank: int
    first: int
    end: int
    payload: memoryview | None
    unfolded: int


class Round:
    def __init__(
        self, opener: int, offer: Offer, tensor: TensorSpec, layout: Layout, machines: dict[int, tuple[int, ...]]
    ) -> None:
        self.opener, self.packed, self.number, self.step = opener, offer.tensor, offer.round, offer.step
        self.tensor, self.layout, self.machines = tensor, layout, machines
        self.ranks = sum(map(len, machines.values()))
        self.units = Units(offer.rate, offer.scale)
        self.state: RoundState | None = None
        self.folded = 0
        self.granted = 0
        self.pushed = dict.fromkeys(machines, 0)  # by machine; a chunk leaves when it is folded
        self.announced: dict[int, int] = {}  # by rank; a chunk leaves when it is pushed
        self.pieces: dict[int, list[Piece]] = {}

    @property
    def idle(self) -> bool:
        return not self.pieces and not self.announced

    @property
    def held(self) -> int:
        """The chunks that some machine has pushed."""
        return functools.reduce(operator.or_, self.pushed.values())

    def payload_bytes(self, chunks: int) -> int:
        return sum(self.layout.payload_bytes(first, end) for first, end in chunk_sets.runs(chunks))

    def complete(self, chunks: int) -> int:
        """Those of `chunks` that every machine has pushed."""
        for pushed in self.pushed.values():
            chunks &= pushed
            if not chunks:
                break
        return chunks

    def promised(self, machine_of: list[int]) -> int:
        """The chunks that every machine has pushed or announced, and that have no grant yet."""
        known = self.pushed.copy()
        for rank, announced in self.announced.items():
            known[machine_of[rank]] |= announced
        chunks = ~self.granted
        for machine_chunks in known.values():
            chunks &= machine_chunks
        return chunks

    def take(self, chunks: int) -> Iterator[tuple[int, int, dict[int, Piece]]]:
        """Removes complete chunks, as runs that lie within one piece of each machine."""
        self.folded |= chunks
        self.granted &= ~chunks
        for machine in self.pushed:
            self.pushed[machine] ^= chunks
        while chunks:
            first, end = chunk_sets.first_run(chunks)
            covering = {}
            for machine in self.machines:
                for piece in self.pieces[machine]:
                    if piece.first <= first < piece.end:
                        covering[machine] = piece
                        if piece.end < end:
                            end = piece.end
                        break
            for machine, piece in covering.items():
                piece.unfolded -= end - first
                if not piece.unfolded:
                    self.pieces[machine].remove(piece)
                    if not self.pieces[machine]:
                        del self.pieces[machine]
            yield first, end, covering
            chunks ^= chunk_sets.span(first, end)
