"""FSDP's buffers have a row for each rank. A machine deals those out among its ranks, and they meet inside it."""

import itertools
from collections.abc import Sequence

import torch

from psrt.torch._c10d.replicas import SameMachine
from psrt.torch._c10d.shares import machines_of
from psrt.torch._lockstep.batches import machine_for
from psrt.torch._replica.table import Table


class Dealing:
    """Every list of other machines starts with the next one, so that they do not all send to the same one first."""

    def __init__(self, machines: Sequence[Sequence[int]], rank: int) -> None:
        first = next(index for index, ranks in enumerate(machines) if rank in ranks)
        self._machines = [*machines[first:], *machines[:first]]
        self._positions = {row: position for ranks in machines for position, row in enumerate(ranks)}
        self.neighbours = own = self._machines[0]
        hands = [[row for ranks in self._machines for row in ranks[index :: len(own)]] for index in range(len(own))]
        self.rows = hands[own.index(rank)]  # this rank's, its own first
        self.width = max(map(len, hands))
        self.order = [row for hand in hands for row in itertools.islice(itertools.cycle(hand), self.width)]  # padded
        self.places = list(map(self.order.index, range(len(self._positions))))

    def holders(self, row: int) -> list[int]:
        """On each machine, this one first."""
        return [ranks[self._positions[row] % len(ranks)] for ranks in self._machines]


class Rows:
    """Making it is a collective, and so is each method. They cross no network."""

    def __init__(self, table: Table, place: torch.device) -> None:
        self.dealing = dealing = Dealing(machines_of(table.holders), table.engine.rank)
        self._table, self._neighbours = table, SameMachine(table.engine)
        self._gpus = machine_for(table.holders, table.holders_prefix, place)
        self._order, self._places = (torch.tensor(each, device=place) for each in (dealing.order, dealing.places))

    def _on_host(self, name: str) -> tuple[SameMachine, str]:
        self._neighbours.timeout = self._table.holders.timeout
        return self._neighbours, f"{self._table.holders_prefix}/({name}){self._neighbours.series}"

    def reduce(self, name: str, values: torch.Tensor, factor: float | torch.Tensor) -> torch.Tensor:
        """This rank's rows of the machine's sum, times `factor`. They are added in fp32 or wider."""
        dealing, members = self.dealing, len(self.dealing.neighbours)
        dealt = values.view(len(dealing.places), -1).index_select(0, self._order)
        total = dealt = dealt.to(torch.promote_types(values.dtype, torch.float32))
        if members > 1:
            total = dealt.new_empty(dealing.width, dealt.shape[1])
            if self._gpus:
                self._gpus.scatter_sum(total.view(-1), dealt.view(-1))
            else:
                group, name = self._on_host(f"gradients of {name}")
                own = slice(group.position * dealing.width, (group.position + 1) * dealing.width)
                group.start([group.reduce(name, dealt, total, "sum", rows=own)], None).wait()
        return total[: len(dealing.rows)].mul_(factor).to(values.dtype)

    def gather(self, name: str, own: torch.Tensor, out: torch.Tensor) -> None:
        """`own` has the bytes of this rank's rows in host memory, and padding up to the dealing's width."""
        members, dealt = len(self.dealing.neighbours), own
        if self._gpus:
            dealt = own.new_empty(members * len(own), own.shape[1], device=out.device)
            self._gpus.gather_parts(dealt.view(-1), own.to(out.device).view(-1))
        elif members > 1:
            (group, name), dealt = self._on_host(f"weights of {name}"), own.new_empty(members * len(own), own.shape[1])
            group.start([group.gather(name, own, dealt.chunk(members))], None).wait()
        torch.index_select(dealt.to(out.device), 0, self._places, out=out.view(torch.uint8).view(-1, own.shape[1]))
