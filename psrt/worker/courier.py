"""Carries transfers through the servers: encodes what the exchange releases, and decodes what returns."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from psrt import _native
from psrt.errors import ProtocolError, PsrtError
from psrt.protocol.messages import Grant, Message, Result, Stable
from psrt.transport.bulk import Payload
from psrt.worker.exchange import Exchange, Part
from psrt.worker.observer import Observer
from psrt.worker.placement import Placement
from psrt.worker.stats import Stats
from psrt.worker.transfer import Transfer

_POOL_CHUNKS = 32  # less work than this is over before another thread has woken


class Link(Protocol):
    def reserve(self, length: int) -> Payload: ...

    def send(self, message: Message, payload: Payload | None = None) -> int: ...


def _close_gaps(data: memoryview, gaps: list[tuple[int, int]]) -> int:
    """Parts of variable length are given room for their worst case. Returns the length without what they left."""
    length = gaps[0][0]
    for (_, start), (end, _) in zip(gaps, [*gaps[1:], (len(data), 0)], strict=True):
        _native.copy(data[start:end], data[length : length + end - start])
        length += end - start
    return length


class Courier:
    def __init__(
        self,
        exchange: Exchange,
        links: Sequence[Link],
        machine: int,
        stats: Stats,
        threads: int = 1,
        observer: Observer | None = None,
    ) -> None:
        self.exchange, self._observer = exchange, observer
        self._links, self._machine, self._stats = links, machine, stats
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "psrt-codec") if threads > 1 else None

    def _work_on(self, parts: list[Part], work: Callable[[Part], None], upwards: bool) -> float:
        """Returns the CPU seconds spent."""

        def timed(share: list[Part]) -> float:
            started = time.thread_time()
            for part in share:
                work(part)
            return time.thread_time() - started

        if not self._pool or sum(part.end - part.first for part in parts) < _POOL_CHUNKS:
            return timed(parts)
        layouts = [part.transfer.operation.layout for part in parts]
        pieces = [
            part.split(self._threads, way.up if upwards else way.down) for part, way in zip(parts, layouts, strict=True)
        ]
        shares = [[piece[i] for piece in pieces if i < len(piece)] for i in range(self._threads)]
        return sum(self._pool.map(timed, shares))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()

    def submit(self, transfer: Transfer) -> None:
        self.exchange.submit(transfer)

    def recover(self, placement: Placement, links: Sequence[Link], epoch: int, machine: int, afresh: bool) -> None:
        """Inputs stay untouched until their results arrive, and encoding repeats, so a lost push is made again."""
        self._links, self._machine = links, machine
        for server, message, payload in self.exchange.recover(placement, epoch, machine, afresh):
            self._stats.bytes_sent += links[server].send(message, None if payload is None else Payload(payload))

    def confirm(self) -> None:
        for server, push in self.exchange.confirmations():
            self._links[server].send(push)

    def send(self) -> None:
        for server, push, parts in self.exchange.partitions():
            link, started = self._links[server], time.monotonic()
            payload = self._encode(link, parts) if parts else None
            if self._observer:
                push = self._observer.on_push(server, push, len(payload.data) if payload else 0, started)
            self._stats.bytes_sent += link.send(push, payload)

    def _encode(self, link: Link, parts: list[Part]) -> Payload:
        for transfer, first, end, _, _ in parts:
            operation = transfer.operation
            self._stats.dense_bytes_sent += round(operation.layout.dense_bytes_of(first, end) * operation.dense_ratio)
        if len(parts) == 1 and (ready := parts[0].transfer.ready_payload(parts[0].first, parts[0].end)):
            return Payload(ready)
        payload, gaps = link.reserve(parts[-1].end_byte), []

        def encode(part: Part) -> None:
            try:
                length = part.transfer.encode(
                    part.first, part.end, self._machine, payload.data[part.start_byte : part.end_byte]
                )
            except ValueError as error:
                raise PsrtError(f"cannot encode {part.transfer.operation.tensor.name!r}: {error}") from None
            if part.start_byte + length < part.end_byte:
                gaps.append((part.start_byte + length, part.end_byte))

        self._stats.encode_seconds += self._work_on(parts, encode, upwards=True)
        return payload.shortened(_close_gaps(payload.data, sorted(gaps))) if gaps else payload

    def receive(self, server: int, message: Message, payload: memoryview, now: float) -> list[Transfer]:
        """Returns the transfers that the message completed."""
        if isinstance(message, Grant):
            self.exchange.on_grant(server, message)
            return []
        if isinstance(message, Stable):
            self.exchange.on_stable(server, message)
            return []
        if not isinstance(message, Result):
            raise ProtocolError(f"server {server} sent an unexpected {type(message).__name__} message")
        parts, complete = self.exchange.on_result(server, message, payload, now)

        def decode(part: Part) -> None:
            try:
                part.transfer.decode(part.first, part.end, payload[part.start_byte : part.end_byte])
            except ValueError as error:
                name = part.transfer.operation.tensor.name
                raise ProtocolError(f"server {server} sent a corrupt result for {name!r}: {error}") from None

        self._stats.decode_seconds += self._work_on(parts, decode, upwards=False)
        if self._observer:
            self._observer.on_result(server, message, len(payload), now)
        return complete
