"""Keeps what earlier backward passes left in `.grad` away from the codec, which would add its error to it again.

Each rank sends only what it has added since. What it left out is added back afterwards: its own copy if all ranks had
the same, as they do unless the script edits gradients, and otherwise the exact mean.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch

from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._lockstep.pruning import Pruning
from psrt.torch._replica.digests import ballot, digest_of_all, digests, disputed

Values = Mapping[torch.Tensor, torch.Tensor]  # by parameter


class LeftOut:
    """Of one exchange. Every rank makes one, and asks for its `means`."""

    def __init__(self, group: Group, prefix: str, parameters: Sequence[torch.Tensor], own: Values) -> None:
        self._group, self._name, self._parameters, self.own = group, f"{prefix}/(earlier passes)", parameters, own
        digest = digest_of_all(digests([own.get(parameter) for parameter in parameters])) if own else 0
        self._vote = group.vote(self._name, ballot([digest]))
        self.pruning = Pruning(group, prefix, parameters)
        self._means: Values | None = None

    @property
    def differed(self) -> bool:
        return self.means() is not self.own

    def means(self) -> Values:
        if self._means is None:
            self._means = self._exact_means() if disputed(self._vote.wait())[0] else self.own
        return self._means

    def _exact_means(self) -> Values:
        group, means, plans = self._group, {}, []
        is_held = group.vote(f"{self._name} held", [parameter in self.own for parameter in self._parameters]).wait()
        for index, parameter in enumerate(self._parameters):
            if is_held[index]:
                mean = means[parameter] = torch.zeros_like(_compat.local_part(parameter), requires_grad=False)
                mean += self.own.get(parameter, 0)
                plans.append(group.reduce(f"{self._name} {index}", mean, mean, "mean"))
        return group.start(plans, means).wait()

    def take_out(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        if parameter in self.own:
            gradient.detach().sub_(self.own[parameter])

    def put_back(self, parameter: torch.Tensor, mean: torch.Tensor, factor: float = 1) -> None:
        if parameter in self.means():
            mean.detach().add_(self.means()[parameter], alpha=factor)

    def put_all_back(self, means: Values) -> None:
        self.pruning.apply(means.items())
        for parameter, mean in means.items() if self.means() else ():
            self.put_back(parameter, mean)


def _uncleared(parameters: Iterable[torch.Tensor]) -> Values:
    held = {p: _compat.local_part(p.grad).detach() for p in parameters if p.grad is not None and not p.grad.is_sparse}
    return held if held and torch.nn.utils.get_total_norm(held.values(), 1.0) != 0 else {}


class EarlierPasses:
    def __init__(self, parameters: Callable[[], Sequence[torch.Tensor]]) -> None:
        self._parameters = parameters
        self._copies: Values = {}
        self._follows_exchange, self._last_pass = False, -1

    @property
    def is_idle(self) -> bool:
        """So `before_pass` need not be called."""
        self._follows_exchange = self._follows_exchange and any(
            parameter.grad is not None for parameter in self._parameters()
        )
        return not (self._follows_exchange or self._copies)

    def before_pass(self) -> None:
        """Before backward adds to any gradient. Calling it again in that pass does nothing."""
        is_new, self._last_pass = self._last_pass != _compat.backward_pass_number(), _compat.backward_pass_number()
        if self._follows_exchange:
            self._follows_exchange, held = False, _uncleared(self._parameters())
            # An overflow stays in the gradient, and must not come back once that is cleared.
            self._copies = {parameter: gradient.nan_to_num(0, 0, 0) for parameter, gradient in held.items()}
        elif self._copies and is_new:
            self._copies = {parameter: self._copies[parameter] for parameter in _uncleared(self._copies)}

    def leave_out(self, group: Group, prefix: str) -> LeftOut:
        """When an exchange begins."""
        copies, self._copies = self._copies, {}
        return LeftOut(group, prefix, self._parameters(), copies)

    def after_exchange(self, was_lossy: bool) -> None:
        self._follows_exchange, self._copies = was_lossy, {}
