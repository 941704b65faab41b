"""The messages between a machine's ranks and its local rank 0."""

from collections.abc import Iterator

import zmq

from psrt.errors import ProtocolError
from psrt.protocol import wire
from psrt.protocol.messages import LocalOrder, LocalReport, Roster
from psrt.protocol.topology import Topology
from psrt.transport import sockets
from psrt.worker.local_order import LocalOrdering


class LocalGroup:
    def __init__(self, context: sockets.Context, roster: Roster, local_rank: int) -> None:
        self._local_rank = local_rank
        self._peers: dict[int, bytes] = {}
        topology = Topology(roster.local_sizes)
        self.regroup(topology, topology.machine_of[roster.rank])
        self.socket = sockets.data_socket(context, zmq.DEALER if local_rank else zmq.ROUTER)
        # An abstract Unix socket leaves no file behind.
        endpoint = f"ipc://@psrt-{roster.job}-{roster.members[roster.rank - local_rank]}"
        if local_rank:
            self.socket.reconnect_ivl = 10
            self.socket.connect(endpoint)
        else:
            self.socket.bind(endpoint)

    def regroup(self, topology: Topology, machine: int) -> None:
        self._ordering = LocalOrdering(topology, machine)

    def report(self, report: LocalReport) -> Iterator[LocalOrder]:
        """Yields the orders that follow at once, as they can on local rank 0."""
        if self._local_rank:
            self.socket.send(wire.pack(report))
        else:
            yield from self._order(report)

    def receive(self) -> Iterator[LocalOrder]:
        for frames in sockets.drain(self.socket):
            message = wire.unpack(frames[-1])
            if isinstance(message, LocalOrder):
                yield message
            elif isinstance(message, LocalReport):
                self._peers[message.local_rank] = frames[0]
                yield from self._order(message)
            else:
                raise ProtocolError(f"a rank of this machine sent an unexpected {type(message).__name__} message")

    def _order(self, report: LocalReport) -> Iterator[LocalOrder]:
        orders = self._ordering.handle(report)
        for member, order in orders.items():
            if member:
                sockets.route(self.socket, self._peers[member], wire.pack(order))
        if 0 in orders:
            yield orders[0]

    def close(self) -> None:
        self.socket.close()
