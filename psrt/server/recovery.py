"""The start of an epoch. A result that any worker holds is final, so it goes first to those that lack it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from psrt.compression.layout import Layout
from psrt.config import MAX_WINDOW_BYTES
from psrt.errors import ProtocolError
from psrt.protocol.messages import Needs, Span
from psrt.transport import chunk_sets

_MAX_HELD_BYTES = 16 * MAX_WINDOW_BYTES  # from one rank


class Recovery:
    def __init__(self, ranks: Iterable[int]) -> None:
        self._silent = set(ranks)
        self._needs: dict[int, Needs] = {}
        self._arrived: dict[int, set[int]] = defaultdict(set)  # by rank: the numbers of its held results
        self._bytes: Counter[int] = Counter()
        self._held: dict[tuple[str, int], dict[tuple[int, int], tuple[Span, Layout, memoryview]]] = defaultdict(dict)

    @property
    def complete(self) -> bool:
        return not self._silent

    def hold(self, rank: int, number: int, span: Span, layout: Layout, payload: memoryview) -> None:
        self._bytes[rank] += len(payload) + 1024
        if self._bytes[rank] > _MAX_HELD_BYTES:
            raise ProtocolError("more results are held than any window allows")
        self._held[span.name, span.round].setdefault((span.first, span.end), (span, layout, payload))
        self._arrived[rank].add(number)
        self._check(rank)

    def need(self, rank: int, needs: Needs) -> None:
        self._needs[rank] = needs
        self._check(rank)

    def _check(self, rank: int) -> None:
        if rank in self._needs and len(self._arrived[rank]) >= self._needs[rank].held:
            self._silent.discard(rank)

    def answers(self) -> Iterator[tuple[int, list[tuple[Span, memoryview]]]]:
        """For each rank, the results that it needs and that another holds."""
        for rank, needs in self._needs.items():
            found = []
            for need in needs.spans:
                covered = 0
                for held, layout, payload in self._held.get((need.name, need.round), {}).values():
                    first, end = max(need.first, held.first), min(need.end, held.end)
                    fresh = chunk_sets.span(first, end) & ~covered if first < end else 0
                    covered |= fresh
                    for first, end in chunk_sets.runs(fresh):
                        part = layout.down.cut(payload, held.first, first, end)
                        found.append((held._replace(first=first, end=end, payload_bytes=len(part)), part))
            yield rank, found
