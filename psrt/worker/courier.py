"""Carries transfers through the servers: encodes what the exchange releases, and decodes what returns."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from psrt.compression.feedback import ResidualStore
from psrt.errors import ProtocolError
from psrt.net.bulk import Payload
from psrt.net.messages import Grant, Message, Result
from psrt.worker.exchange import Exchange, Part
from psrt.worker.stats import Stats
from psrt.worker.transfer import Transfer

_POOL_CHUNKS = 32  # less work than this is over before another thread has woken


class Link(Protocol):
    def reserve(self, length: int) -> Payload: ...

    def send(self, message: Message, payload: Payload | None = None) -> int: ...


class Courier:
    def __init__(self, exchange: Exchange, links: Sequence[Link], machine: int, stats: Stats, threads: int = 1) -> None:
        self.exchange = exchange
        self._links, self._machine, self._stats = links, machine, stats
        self._residuals = ResidualStore()
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "psrt-codec") if threads > 1 else None

    def _work_on(self, parts: list[Part], work: Callable[[Part], None]) -> float:
        """Returns the CPU seconds spent."""

        def timed(share: list[Part]) -> float:
            started = time.thread_time()
            for part in share:
                work(part)
            return time.thread_time() - started

        if not self._pool or sum(part.end - part.first for part in parts) < _POOL_CHUNKS:
            return timed(parts)
        pieces = [part.split(self._threads) for part in parts]
        shares = [[piece[i] for piece in pieces if i < len(piece)] for i in range(self._threads)]
        return sum(self._pool.map(timed, shares))

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()

    def submit(self, transfer: Transfer) -> None:
        operation = transfer.operation
        if operation.layout.codec.feedback:
            name, length = operation.tensor.name, operation.layout.length
            transfer.residual = self._residuals.begin(name, length, operation.step or 0)
        self.exchange.submit(transfer)

    def send(self) -> None:
        for server, push, parts in self.exchange.partitions():
            link = self._links[server]
            self._stats.bytes_sent += link.send(push, self._encode(link, parts) if parts else None)

    def _encode(self, link: Link, parts: list[Part]) -> Payload:
        if len(parts) == 1 and (ready := parts[0].transfer.ready_payload(parts[0].first, parts[0].end)):
            self._stats.dense_bytes_sent += len(ready)
            return Payload(ready)
        payload = link.reserve(parts[-1].end_byte)

        def encode(part: Part) -> None:
            part.transfer.encode(part.first, part.end, self._machine, payload.data[part.start_byte : part.end_byte])

        self._stats.encode_seconds += self._work_on(parts, encode)
        for transfer, first, end, *_ in parts:
            self._stats.dense_bytes_sent += len(transfer.operation.layout.dense(transfer.sources[0], first, end))
        return payload

    def receive(self, server: int, message: Message, payload: memoryview, now: float) -> list[Transfer]:
        """Returns the transfers that the message completed."""
        if isinstance(message, Grant):
            self.exchange.on_grant(server, message)
            return []
        if not isinstance(message, Result):
            raise ProtocolError(f"server {server} sent an unexpected {type(message).__name__} message")
        parts, complete = self.exchange.on_result(server, message, now)

        def decode(part: Part) -> None:
            try:
                part.transfer.decode(part.first, part.end, payload[part.start_byte : part.end_byte])
            except ValueError as error:
                name = part.transfer.operation.tensor.name
                raise ProtocolError(f"server {server} sent a corrupt result for {name!r}: {error}") from None

        self._stats.decode_seconds += self._work_on(parts, decode)
        return complete
