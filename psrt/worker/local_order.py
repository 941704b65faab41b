"""Local rank 0's state machine: it matches its machine's tensors by name and publishes one order for all."""

from collections import defaultdict

from psrt.protocol import wire
from psrt.protocol.agreement import mismatch
from psrt.protocol.messages import LocalOrder, LocalReport, Ordered, Settled, Staged
from psrt.protocol.topology import Topology


class LocalOrdering:
    def __init__(self, topology: Topology, machine: int) -> None:
        self._topology, self._machine = topology, machine
        self._staged: dict[str, dict[int, Staged]] = {}
        self._reducing: dict[str, tuple[tuple[int, ...], list[Settled]]] = {}

    def handle(self, report: LocalReport) -> dict[int, LocalOrder]:
        """The orders for each local rank. Raises TensorMismatchError."""
        reduce: dict[int, list[Ordered]] = defaultdict(list)
        gather: dict[int, list[Settled]] = defaultdict(list)
        for settled in report.reduced:
            name = settled.name
            members, outcomes = self._reducing[name]
            outcomes.append(settled)
            if len(outcomes) == len(members):
                del self._reducing[name]
                for member in members:
                    gather[member].append(
                        Settled(name, all(o.finite for o in outcomes), all(o.whole for o in outcomes))
                    )
        for staged in report.staged:
            tensor = wire.unpack_tensor(staged.tensor)
            arrived = self._staged.setdefault(tensor.name, {})
            self._compare(arrived, report.local_rank, staged)
            arrived[report.local_rank] = staged
            members = self._topology.machines_of(tensor.ranks)[self._machine]
            if len(arrived) == len(members):
                del self._staged[tensor.name]
                self._reducing[tensor.name] = members, []
                ordered = Ordered(tensor.name, tuple(arrived[member].slot for member in members))
                for member in members:
                    reduce[member].append(ordered)
        return {member: LocalOrder(tuple(reduce[member]), tuple(gather[member])) for member in {*reduce, *gather}}

    def _compare(self, arrived: dict[int, Staged], local_rank: int, staged: Staged) -> None:
        other_rank, other = next(iter(arrived.items()), (local_rank, staged))
        if (other.tensor, other.step) != (staged.tensor, staged.step):
            first_rank = self._topology.first_rank[self._machine]
            raise mismatch(
                (first_rank + other_rank, wire.unpack_tensor(other.tensor), other.step),
                (first_rank + local_rank, wire.unpack_tensor(staged.tensor), staged.step),
            )
