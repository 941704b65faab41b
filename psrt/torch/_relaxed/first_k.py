"""First k of n: every replica applies every round, with the gradients of whoever was ready for it."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from psrt.errors import SetupError
from psrt.protocol.messages import TensorSpec
from psrt.protocol.pace_messages import Ready
from psrt.torch._optim.averager import in_layout_of
from psrt.torch._relaxed.hyperparameters import hyperparameters, plain_numbers
from psrt.torch._relaxed.pacer import Pacer
from psrt.torch._relaxed.paces import FirstK
from psrt.torch._runtime.buffers import bytes_of
from psrt.worker.relaxed.first_k_rounds import FirstKRounds, LoggedRound


class FirstKPacer(Pacer[FirstK]):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if isinstance(self.optimizer, torch.optim.LBFGS):
            raise SetupError("FirstK applies rounds without a backward pass for each, which L-BFGS needs")
        self.gradients.op = "sum"
        self._turns = FirstKRounds(self.engine, self.gradients.prefix, self._catch_up)

    def start(self, parameters: list[torch.Tensor]) -> None:
        super().start(parameters)
        tensors = [self.gradients.tensor(parameter) for parameter in parameters]
        tensors.append(TensorSpec(f"{self.gradients.prefix}/(gradients in the round)", "int32", (len(tensors),), "sum"))
        self._turns.tensors, self._turns.steps = tensors, [self.gradients.kept_steps[t.name] for t in tensors]
        self._turns.counts_steps = [self.gradients.may_have_state] * len(parameters) + [False]
        self.share(parameters)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with self._turns.in_use():
            with torch.enable_grad():
                loss = closure() if closure else None
            present = torch.tensor([p.grad is not None for p in self.parameters], dtype=torch.int32, device="cpu")
            self._turns.contribution = [*map(self._own_gradient, self.parameters), bytes_of(present)]
            groups = [
                {key: plain_numbers(value) for key, value in group.items() if key != "params"}
                for group in self.optimizer.param_groups
            ]
            ready = Ready(self._turns.name, self.pace.k, self.pace.staleness, True, json.dumps(groups))
            self._turns.take(ready, self.pace.deadline)
            self._catch_up()
            self.engine.count_step()
        return loss

    def finish(self) -> None:
        self._turns.finish()
        for tensor, step in zip(self._turns.tensors, self._turns.steps, strict=True):
            self.gradients.kept_steps[tensor.name] = step

    def _own_gradient(self, parameter: torch.Tensor) -> memoryview:
        copy = torch.empty(parameter.shape, dtype=parameter.dtype, device="cpu")
        return bytes_of(copy.zero_() if parameter.grad is None else copy.copy_(parameter.grad.detach().to_dense()))

    def _catch_up(self) -> None:
        own = [parameter.grad for parameter in self.parameters]
        try:
            for logged in self._turns.missed():
                self._apply(logged)
        finally:
            for parameter, gradient in zip(self.parameters, own, strict=True):
                parameter.grad = gradient

    def _apply(self, logged: LoggedRound) -> None:
        *sums, counts = logged.sums
        present = np.frombuffer(counts, np.int32).tolist()
        for parameter, memory, count in zip(self.parameters, sums, present, strict=True):
            parameter.grad = None
            total = torch.frombuffer(memory, dtype=parameter.dtype).view(parameter.shape) if len(memory) else None
            # Residuals drain in every round, also in one in which no rank had this gradient.
            if total is not None and (count or (self.gradients.may_have_state and total.any())):
                parameter.grad = in_layout_of(parameter, total.div_(logged.contributors).to(parameter.device))
        with hyperparameters(self.optimizer, json.loads(logged.settings)), torch.inference_mode(False):
            self.plain_step()
        self.rounds += 1
