"""Keeps a codec's noise off pruned weights: those that are zero, and whose gradient a hook zeroes on every rank."""

from collections.abc import Iterable, Sequence

import torch

from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.handle import Handle
from psrt.torch._replica.digests import ballot, digest_of_all, digests, disputed


def _may_be_pruned(parameter: torch.Tensor) -> bool:
    """Without a hook, a script masks the mean or the weight itself, and needs no help."""
    packages = (str(getattr(hook, "__module__", "")).partition(".")[0] for hook in _compat.hooks_of(parameter))
    has_hook = any(package != "psrt" for package in packages)
    return has_hook and parameter.dim() > 1 and not _compat.local_part(parameter).detach().all()


class Pruning:
    """Of one exchange. Every rank makes one, and calls `propose` and then `agree`."""

    def __init__(self, group: Group, prefix: str, parameters: Sequence[torch.Tensor]) -> None:
        self._group, self._name, self._parameters = group, f"{prefix}/(pruned)", parameters
        self._candidates = set(filter(_may_be_pruned, _compat.with_hooks(parameters)))
        self._own: dict[torch.Tensor, torch.Tensor] = {}
        self._vote: Handle[list[int]] | None = None
        self.masks: dict[torch.Tensor, torch.Tensor] = {}  # where the true mean is zero

    def note(self, gradients: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Before they leave."""
        for parameter, gradient in gradients if self._candidates and not self._vote else ():
            if parameter in self._candidates:
                self._own[parameter] = (gradient == 0) & (_compat.local_part(parameter).detach() == 0)

    def propose(self) -> None:
        digest = digest_of_all(digests(list(map(self._own.get, self._parameters)))) if self._own else 0
        self._vote = self._group.vote(self._name, ballot([digest]))

    def agree(self) -> None:
        """Masks travel only if the ranks' differ."""
        group, masks = self._group, self._own
        if self._vote and disputed(self._vote.wait())[0]:
            is_held = group.vote(f"{self._name} held", [p in masks for p in self._parameters], "min").wait()
            masks = {p: masks[p] for p, held in zip(self._parameters, is_held, strict=True) if held}
            plans = [group.reduce(f"{self._name} {index}", m, m, "min") for index, m in enumerate(masks.values())]
            group.start(plans, None).wait()
        self.masks = masks

    def apply(self, means: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for parameter, mean in means if self.masks else ():
            if parameter in self.masks:
                mean.detach().masked_fill_(self.masks[parameter], 0)
