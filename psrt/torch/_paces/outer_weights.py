"""The synchronised weights, or anchors, and how far this one has moved from them."""

from collections.abc import Iterable, Mapping

import torch

from psrt.torch import _compat
from psrt.torch._paces.masters import Masters

ByParameter = dict[torch.Tensor, torch.Tensor]


def own_part(parameter: torch.Tensor) -> torch.Tensor:
    return _compat.local_part(parameter).detach()


def wide_dtype(parameter: torch.Tensor) -> torch.dtype:
    """fp32 or wider, so that small outer steps add up."""
    return torch.promote_types(parameter.dtype, torch.float32)


def wide_copy(values: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    return values.detach().to(parameter.device, wide_dtype(parameter), copy=True, memory_format=torch.contiguous_format)


class OuterWeights:
    """A parameter's unsent progress is its distance from its base, which is its anchor unless `bases` has another.

    So a round may change the anchors at any time. The parameters follow when they `adopt` them, between steps.
    """

    def __init__(self, lr: float, momentum: float, masters: Masters) -> None:
        self._lr, self.momentum, self._masters = lr, momentum, masters
        self.anchors: ByParameter = {}
        self.momenta: ByParameter = {}
        self.bases: ByParameter = {}

    def own(self, parameter: torch.Tensor) -> torch.Tensor:
        return own_part(parameter)

    def show_anchors(self) -> None:
        """After they were set other than by a round."""

    def end(self) -> None:
        """The parameters are the only weights again."""
        self.bases = {}

    def begin(self, parameters: Iterable[torch.Tensor], has_progress: bool) -> None:
        # An anchor is more precise than a 16-bit parameter, so it stays unless the user has changed the weights.
        kept = {p: a for p, a in self.anchors.items() if has_progress or torch.equal(a.to(p.dtype), own_part(p))}
        self.anchors = {p: kept[p] if p in kept else wide_copy(own_part(p), p) for p in parameters}
        if self.momentum:
            self.momenta |= {p: torch.zeros_like(a) for p, a in self.anchors.items() if p not in self.momenta}

    def base(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.bases[parameter] if parameter in self.bases else self.anchors[parameter].to(parameter.dtype)

    def write_change(self, parameter: torch.Tensor, out: torch.Tensor) -> None:
        torch.sub(self.base(parameter).to(out.dtype), self.own(parameter), out=out)

    def _keep_base(self, parameter: torch.Tensor) -> None:
        if parameter not in self.bases:
            self.bases[parameter] = self.anchors[parameter].to(parameter.dtype, copy=True)

    def take_step(self, parameter: torch.Tensor, change: torch.Tensor, with_momentum: bool, keeps_base: bool) -> None:
        """It overwrites `change`."""
        if keeps_base:
            self._keep_base(parameter)
        if self.momentum and with_momentum:
            change.add_(self.momenta[parameter].mul_(self.momentum).add_(change), alpha=self.momentum)
        self.anchors[parameter].sub_(change, alpha=self._lr)

    def adopt(self, parameters: Iterable[torch.Tensor]) -> None:
        """Each becomes its anchor, plus what it has learnt since its base."""
        for parameter in parameters:
            own, anchor, base = self.own(parameter), self.anchors[parameter], self.bases.pop(parameter, None)
            if base is None:
                continue
            if own.dtype == anchor.dtype:
                own.sub_(base).add_(anchor)
            else:
                self._move(parameter, own.to(anchor.dtype).sub_(base).add_(anchor))

    def _move(self, parameter: torch.Tensor, values: torch.Tensor) -> None:
        self._masters.before_moving(parameter, self.own(parameter), values)
        self.own(parameter).copy_(values)

    def drop_non_finite(self) -> None:
        """No round would take such progress, and through the forward pass one parameter spoils all."""
        for parameter in self.anchors:
            if not self.own(parameter).isfinite().all():
                self.own(parameter).copy_(self.base(parameter))

    def reset(self, parameters: Iterable[torch.Tensor]) -> None:
        """Each becomes its anchor."""
        for parameter in parameters:
            self._move(parameter, self.anchors[parameter])
            self.bases.pop(parameter, None)

    def add_start(self, parameter: torch.Tensor, start: Mapping[str, torch.Tensor], steps_taken: int) -> None:
        """The outer step is linear, so a newcomer can take steps from zero before it learns where they started."""
        anchor = self.anchors[parameter]
        anchor.add_(start["anchor"].to(anchor.device))
        if self.momentum:
            momentum, decay = start["momentum"].to(anchor.device), self.momentum**steps_taken
            anchor.sub_(momentum, alpha=self._lr * self.momentum**2 * (1 - decay) / (1 - self.momentum))
            self.momenta[parameter].add_(momentum, alpha=decay)
