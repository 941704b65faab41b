"""When the servers change, each sends the residuals of the chunks that it loses to their new owners."""

import collections
import threading
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from psrt import _native
from psrt.compression.arrays import encoded
from psrt.compression.layout import Layout, layout_of
from psrt.config import Config
from psrt.consensus.clocks import Clocks
from psrt.errors import PeerLostError, ProtocolError, PsrtError
from psrt.log import logger
from psrt.protocol import wire
from psrt.protocol.messages import Endpoint, Residual, Roster
from psrt.protocol.placement import shares_in
from psrt.transport import addresses, sockets
from psrt.transport.client_connection import ClientConnection

_PIECE_ELEMENTS, _WINDOW = 1 << 15, 8

Holder = _native.ServerIo | _native.ServerCore


class Piece(NamedTuple):
    identity: bytes
    elements: slice


def _tensor_of(identity: bytes) -> tuple[bytes, Layout]:
    tensor = wire.unpack_tensor(identity)
    return encoded(tensor.owner), layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec)


def departures(
    holder: Holder, old_shares: Sequence[float], old_index: int, shares: Sequence[float], index: int
) -> dict[int, list[Piece]]:
    """By the index of the new owner."""
    pieces = collections.defaultdict(list)
    for identity in holder.residuals():
        name, layout = _tensor_of(identity)
        before, after = (_native.stripes(s, name, layout.chunks, layout.placement_bytes) for s in (old_shares, shares))
        own = [(first, end) for server, first, end in before if server == old_index]
        if not own:  # so it has missed steps, and would spoil what arrives
            holder.forget_residual(name)
        for server, first, end in after if own else ():
            span = layout.elements(max(first, own[0][0]), min(end, own[0][1]))
            for start in range(span.start, span.stop, _PIECE_ELEMENTS) if server != index else ():
                pieces[server].append(Piece(identity, slice(start, min(span.stop, start + _PIECE_ELEMENTS))))
    return pieces


def take(holder: Holder, pieces: list[Piece], key: str, epoch: int) -> Iterator[tuple[Residual, memoryview]]:
    for identity, span in pieces:
        name, layout = _tensor_of(identity)
        if taken := holder.take_residual(name, layout.length, span.start, span.stop):
            lineage, step, kept_scale, candidate_scale, kept, candidate = taken
            residual = Residual(key, epoch, identity, span.start, lineage, step, kept_scale, candidate_scale, len(kept))
            yield residual, memoryview(kept + candidate)


def put(holder: Holder, residual: Residual, payload: memoryview) -> None:
    try:
        name, layout = _tensor_of(residual.tensor)
        values = bytes(payload[: residual.kept_bytes]), bytes(payload[residual.kept_bytes :])
        state = residual.lineage, residual.step, residual.kept_scale, residual.candidate_scale
        holder.put_residual(name, residual.tensor, layout.length, residual.first, *state, *values)
    except (ValueError, TypeError) as error:
        raise ProtocolError(f"a residual does not fit its tensor ({str(error)[:200]})") from None


class Move:
    """On a thread, since this server receives meanwhile. It takes as long as the link needs."""

    def __init__(
        self, config: Config, io: _native.ServerIo, old: Roster, new: Roster, root: str, earlier: "Move | None"
    ) -> None:
        self._config, self._io, self._roster, self._root = config, io, new, root
        self._patience, self._is_cancelled = Clocks.of(config).succession + io.sockets.patience, False
        old_index, index = ([server.number for server in roster.servers].index(new.rank) for roster in (old, new))
        self._pieces = departures(io, shares_in(old), old_index, shares_in(new), index)
        if earlier:
            earlier.cancel()
        self._thread = threading.Thread(target=self._run, args=[earlier], name="psrt-residuals", daemon=True)
        if self._pieces or (earlier and not earlier.is_done):
            self._thread.start()

    @property
    def is_done(self) -> bool:
        return not self._thread.is_alive()

    def cancel(self) -> None:
        self._is_cancelled = True

    def _run(self, earlier: "Move | None") -> None:
        if earlier and not earlier.is_done:
            earlier._thread.join()
        for index, pieces in self._pieces.items():
            server = self._roster.servers[index]
            residuals = take(self._io, pieces, self._roster.key, self._roster.epoch)
            try:
                self._send(server, residuals)
            except PsrtError as error:
                logger.warning("some residuals of chunks that moved to server %d are lost: %s", server.number, error)
                collections.deque(residuals, maxlen=0)  # they must not stay behind

    def _send(self, server: Endpoint, residuals: Iterator[tuple[Residual, memoryview]]) -> None:
        endpoint = sockets.tcp_endpoint(addresses.seen_from(server.address, self._root), server.port)
        with ClientConnection(self._config, endpoint, "that server", self._patience) as receiver:
            under_way = 0
            for residual in residuals:
                receiver.send(*residual)
                if (under_way := under_way + 1) == _WINDOW:
                    self._await_receipt(receiver)
                    under_way -= 1
            for _ in range(under_way):
                self._await_receipt(receiver)

    def _await_receipt(self, receiver: ClientConnection) -> None:
        deadline = time.monotonic() + self._patience
        while not (self._is_cancelled or receiver.socket.poll(100) or time.monotonic() >= deadline):
            pass
        if self._is_cancelled:
            raise PeerLostError("a server died meanwhile")
        receiver.receive(0)
