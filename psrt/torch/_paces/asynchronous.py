"""Asynchronous SGD: a step alone, whose change is added to the weights that the servers hold."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch

from psrt.compression.codec import RESIDUAL, Codec
from psrt.compression.rules import applied_spec
from psrt.compression.spec import parse_spec
from psrt.compression.state import Snapshot, StateStore
from psrt.errors import SetupError
from psrt.protocol.messages import TensorSpec
from psrt.protocol.pace_messages import FINISHED
from psrt.sync.policy import Async
from psrt.sync.rounds import Quorum
from psrt.torch._paces.pacer import Pacer, by_parameter, values_of
from psrt.torch._replica.table import Table
from psrt.worker.async_weights import AsyncWeights
from psrt.worker.weight_copy import WeightCopy

_STALENESS_PER_RANK = 8


class AsyncPacer(Pacer[Async]):
    has_free_rounds = True
    _copy: WeightCopy

    def __init__(self, pace: Async, table: Table) -> None:
        super().__init__(pace, table)
        if not self.engine.config.uses_servers:
            raise SetupError(
                "asynchronous training keeps the weights on servers, and a job on one machine has none: "
                "set BYTEPS_FORCE_DISTRIBUTED=1 and start one, or use FirstK"
            )
        self._turns = AsyncWeights(self.engine, table.prefix, table.prefix, Quorum(), cast(Any, self))
        self._states = StateStore()  # each rank's own, where lockstep keeps one for each machine
        self._steps = self._earlier_rounds = 0

    def objection_to(self, codec: Codec) -> str | None:
        if codec.per_rank or codec.values["clip"]:
            return "it takes several rounds of all workers"
        return super().objection_to(codec)

    def _tensor(self, parameter: torch.Tensor, dtype: str) -> TensorSpec:
        compressible = parameter.dim() > 1 and not parameter.is_complex()
        least = self.table.min_bytes if compressible else math.inf
        spec = applied_spec(self.table.codec_of(parameter), dtype, parameter.numel(), least)
        return TensorSpec(self.table.names[parameter], dtype, tuple(values_of(parameter).shape), "sum", spec)

    def start(self, parameters: list[torch.Tensor]) -> None:
        super().start(parameters)
        self.share(parameters)
        dtype = "float64" if any(values_of(p).dtype == torch.float64 for p in parameters) else "float32"
        tensors = [self._tensor(parameter, dtype) for parameter in parameters]
        flat = torch.empty(sum(math.prod(t.shape) for t in tensors), dtype=getattr(torch, dtype), device="cpu")
        self._held, self._change = self._views(flat), torch.empty_like(flat)
        for parameter, held in zip(parameters, self._held, strict=True):
            held.copy_(values_of(parameter))
        self._earlier_rounds = self.rounds
        self._without_feedback = [index for index, t in enumerate(tensors) if not parse_spec(t.codec).stateful]
        self._copy = WeightCopy(self._turns.name, self.runs, self.engine.rank, self.engine.size, tensors, flat.numpy())
        self._turns.start(self._copy)
        with self._turns.held():
            self._turns.rounds.run, self._turns.is_running = self.runs, True

    def _views(self, flat: torch.Tensor) -> list[torch.Tensor]:
        shapes = [values_of(parameter).shape for parameter in self.parameters]
        return [part.view(shape) for part, shape in zip(flat.split([s.numel() for s in shapes]), shapes, strict=True)]

    def step(self, *args: Any, **kwargs: Any) -> Any:
        with self._turns.held():
            loss = self.take_step(*args, **kwargs)
            for parameter, held, change in zip(self.parameters, self._held, self._views(self._change), strict=True):
                own = values_of(parameter)
                torch.sub(own.to("cpu", held.dtype), held.to(own.dtype), out=change)
            if not self.is_finite([self._change]):
                self._change.zero_()
            self._pay_for_earlier_codecs()
            encoded = self._copy.encode(self._change.numpy(), self._steps, self._states)
            self._steps += 1
            self._turns.await_turn(self.pace.staleness or _STALENESS_PER_RANK * self.engine.size)
            self._turns.exchange(encoded)
            self._adopt()
            self.engine.count_step()
        return loss

    def _pay_for_earlier_codecs(self) -> None:
        while self._without_feedback:
            index = self._without_feedback.pop()
            if (name := self.table.names[self.parameters[index]]) in self._states:
                if (owed := self._states.kept(name, self._steps).arrays.get(RESIDUAL)) is not None:
                    self._views(self._change)[index].view(-1).add_(torch.from_numpy(owed))
                self._states.replace(name, self._steps, Snapshot.of({}))

    def finish(self) -> None:
        with self._turns.held():
            self._turns.begin_rest(FINISHED)
            self._turns.end_rest()
            self.catch_up()
            self._turns.is_running = False

    def catch_up(self) -> None:
        self._turns.exchange(None)
        self._adopt()

    def _adopt(self) -> None:
        for parameter, held in zip(self.parameters, self._held, strict=True):
            values_of(parameter).copy_(held)
        self.rounds = self._earlier_rounds + self._copy.changes

    def state_dict(self, is_for_all: bool) -> dict[str, Any]:
        kept = (self._states.kept(name, self._steps).arrays for name in self.table.names.values())
        residuals = {
            i: torch.from_numpy(arrays[RESIDUAL].copy()) for i, arrays in enumerate(kept) if RESIDUAL in arrays
        }
        return {
            **super().state_dict(is_for_all),
            "steps": self._steps,
            "rank": self.engine.rank,
            "residuals": residuals,
        }

    def load_state_dict(self, state: Mapping[str, Any], parameters: list[torch.Tensor]) -> None:
        residuals = by_parameter(state.get("residuals", {}), parameters)
        super().load_state_dict(state, parameters)
        self._states, self._steps = StateStore(), state.get("steps", 0)
        if state.get("rank") == self.engine.rank:  # what one rank owes, no other should pay
            for parameter, residual in residuals.items():
                owed = Snapshot.of({RESIDUAL: residual.cpu().numpy().copy()})
                self._states.replace(self.table.names[parameter], self._steps, owed)
