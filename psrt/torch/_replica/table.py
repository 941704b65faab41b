"""One model's tensors: their names, their codecs, and the ranks that hold them."""

import itertools
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch

from psrt.compression.codec import Codec
from psrt.compression.rules import applied_spec, parse_rules
from psrt.compression.state import Snapshot
from psrt.log import logger
from psrt.planner.plan import Plan, PlannedTensor
from psrt.protocol.messages import Release, TensorSpec
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.replicas import Shard
from psrt.torch._replica.choice import Choice
from psrt.torch._runtime import sessions
from psrt.torch._runtime.buffers import dtype_name, in_memory_order


def _release(group: Group, prefix: str) -> None:
    group.engine.releases.add(Release(prefix, tuple(group.ranks)))
    group.engine.meter.set_codec_samples(prefix, [], {})


class Gathered(Protocol):
    """The machine's copy of weights that are sharded over all ranks."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Table:
    _serials = itertools.count()

    def __init__(
        self, group: Group, kind: str, named: Iterable[tuple[str, torch.Tensor]], shard: Shard | None, series: str = ""
    ) -> None:
        """`kind` is "model" or "optimizer". Each is numbered in the order of construction, within its `series`."""
        session = sessions.current()
        self.group, self.engine, self.is_model, self.serial = group, group.engine, kind == "model", next(self._serials)
        self.number = session.next_wrapper(f"{kind}{group.series}{series}")
        self.prefix = f"{kind} {self.number}{group.series}{series}"
        self.sharding, self.shard = shard, shard.label if shard else ""
        # The ranks that hold any part of the model, and what their common names start with.
        self.holders, self.holders_prefix = shard.holders if shard else group, self.prefix
        if shard:
            series = self.holders.series
            self.holders_prefix = f"sharded {kind} {session.next_wrapper(f'sharded {kind}{series}')}{series}"
        self.names: dict[torch.Tensor, str] = {}
        self.kept_steps, self.choice = session.kept_steps, Choice(parse_rules("none"))
        self.lineages: Counter[torch.Tensor] = Counter()  # how often the servers' state for each was taken or replaced
        self.sent_as: dict[torch.Tensor, tuple[str, tuple[int, ...]]] = {}  # dtype, and shape in memory order
        # Where members change, a newcomer cannot know whether a codec was ever used.
        self.counts_steps = self.may_have_state = bool(self.engine.config.min_workers)  # the same on all ranks
        self.has_residuals = False  # they outlast their codec
        self.gathered: Gathered | None = None
        self._in_name_order: list[torch.Tensor] = []
        weakref.finalize(self, _release, group, self.prefix).atexit = False
        self.add(named)

    def add(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, parameter in named_parameters:
            self.names.setdefault(parameter, f"{self.prefix}/{name}")

    def replace(self, old: torch.Tensor, new: torch.Tensor) -> None:
        self.names = {new if parameter is old else parameter: name for parameter, name in self.names.items()}
        self.lineages[new], self._in_name_order = self.lineages.pop(old, 0), []
        if old in self.sent_as:
            self.sent_as[new] = self.sent_as.pop(old)

    def named(self) -> dict[str, torch.Tensor]:
        return {self.own_name(parameter): parameter for parameter in self.names}

    def former_names(self) -> dict[str, str]:
        """Earlier releases stored an optimizer's parameters by position, unless they were given `named_parameters`."""
        own = self.named()
        return {f"parameter {index}": name for index, name in enumerate(own) if f"parameter {index}" not in own}

    def trained(self) -> list[torch.Tensor]:
        return [parameter for parameter in self.in_name_order() if parameter.requires_grad]

    def in_name_order(self) -> list[torch.Tensor]:
        """The one order that all ranks share."""
        if len(self._in_name_order) != len(self.names):
            self._in_name_order = sorted(self.names, key=self.names.__getitem__)
        return self._in_name_order

    def own_name(self, parameter: torch.Tensor) -> str:
        return self.names[parameter].removeprefix(f"{self.prefix}/")

    def codec_of(self, parameter: torch.Tensor, choice: Choice | None = None) -> Codec:
        return (choice or self.choice).rules.codec_for(self.own_name(parameter), parameter.numel())

    @property
    def crosses_servers(self) -> bool:
        engine, ranks = self.engine, self.group.ranks
        return engine.config.uses_servers and (not ranks or len(engine.topology.machines_of(ranks)) > 1)

    @property
    def is_fully_sharded(self) -> bool:
        """Over ranks of several machines, with no replicas."""
        machines = self.engine.topology.machines_of(self.holders.ranks)
        return self.is_model and bool(self.shard) and len(self.group.members) == 1 < len(machines)

    @property
    def min_bytes(self) -> int:
        config = self.engine.config
        return config.min_compress_bytes if config.fixes_min_compress_bytes else self.choice.min_bytes

    def _usual_shape(self, parameter: torch.Tensor) -> tuple[int, ...]:
        """DDP's buckets hold a gradient in its parameter's memory order, if that has no gaps."""
        if self.shard:
            return tuple(_compat.local_part(parameter).shape)
        ordered = in_memory_order(parameter)
        return tuple((ordered if self.is_model and ordered.is_contiguous() else parameter).shape)

    def tensor(self, parameter: torch.Tensor) -> TensorSpec:
        """How its gradient or its change travels."""
        dtype, shape = self.sent_as.get(parameter) or (dtype_name(parameter), self._usual_shape(parameter))
        config, lineage = self.engine.config, self.lineages[parameter]
        least = self.min_bytes if config.uses_servers and parameter.dim() > 1 else math.inf
        # A shard is compressed if its whole parameter would be.
        length = parameter.numel() if self.shard and all(shape) else math.prod(shape)
        spec = applied_spec(self.codec_of(parameter), dtype, length, least)
        return TensorSpec(
            self.names[parameter], dtype, shape, "mean", spec, self.group.ranks, f"state {lineage}" if lineage else ""
        )

    def snapshot(self, parameter: torch.Tensor) -> Snapshot:
        """This rank's codec state, as the next step will find it."""
        return self.engine.states.kept(self.names[parameter], self.kept_steps[self.names[parameter]])

    def use(self, choice: Choice) -> None:
        self.choice = choice
        self.has_residuals |= choice.is_stateful
        self.counts_steps |= choice.rules.text != "none"
        self.may_have_state |= self.counts_steps or bool(choice.goal)

    def expect_state(self) -> None:
        """A residual may outlive its codec, and is paid again and again unless steps are counted."""
        self.counts_steps = self.may_have_state = self.has_residuals = True

    def plan(self, **facts: Any) -> Plan:
        tensors = (PlannedTensor(name, p.numel(), self.codec_of(p).spec) for name, p in self.named().items())
        return Plan(tuple(tensors), **{"min_compress_bytes": self.min_bytes, **facts})

    def log(self, line: str) -> None:
        """Once for all ranks."""
        if self.is_fully_sharded:
            self.announce(line)
        elif self.group.position == 0:
            logger.warning("%s: %s", self.prefix, line)

    def announce(self, line: str) -> None:
        """Once for all shards too."""
        if self.holders.position == 0:
            logger.warning("%s: %s", self.holders_prefix, line)
