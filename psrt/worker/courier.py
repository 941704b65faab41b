"""Carries transfers through the servers: encodes what the exchange releases, and decodes what returns."""

import time
from collections.abc import Sequence
from typing import Protocol

from psrt.compression.feedback import ResidualStore
from psrt.errors import ProtocolError
from psrt.net.bulk import Payload
from psrt.net.messages import Grant, Message, Result
from psrt.worker.exchange import Exchange, Part
from psrt.worker.stats import Stats
from psrt.worker.transfer import Transfer


class Link(Protocol):
    def reserve(self, length: int) -> Payload: ...

    def send(self, message: Message, payload: Payload | None = None) -> int: ...


class Courier:
    def __init__(self, exchange: Exchange, links: Sequence[Link], machine: int, stats: Stats) -> None:
        self.exchange = exchange
        self._links, self._machine, self._stats = links, machine, stats
        self._residuals = ResidualStore()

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
        started = time.thread_time()
        payload = link.reserve(parts[-1].end_byte)
        for transfer, first, end, start_byte, end_byte in parts:
            transfer.encode(first, end, self._machine, payload.data[start_byte:end_byte])
            self._stats.dense_bytes_sent += len(transfer.operation.layout.dense(transfer.sources[0], first, end))
        self._stats.encode_seconds += time.thread_time() - started
        return payload

    def receive(self, server: int, message: Message, payload: memoryview, now: float) -> list[Transfer]:
        """Returns the transfers that the message completed."""
        if isinstance(message, Grant):
            self.exchange.on_grant(server, message)
            return []
        if not isinstance(message, Result):
            raise ProtocolError(f"server {server} sent an unexpected {type(message).__name__} message")
        parts, complete = self.exchange.on_result(server, message, now)
        started = time.thread_time()
        for transfer, first, end, start_byte, end_byte in parts:
            try:
                transfer.decode(first, end, payload[start_byte:end_byte])
            except ValueError as error:
                name = transfer.operation.tensor.name
                raise ProtocolError(f"server {server} sent a corrupt result for {name!r}: {error}") from None
        self._stats.decode_seconds += time.thread_time() - started
        return complete
