"""For a script that does not know of local steps: the parameters hold this worker's own weights only while it trains.

In between they show the anchors, so whatever the script evaluates or saves is the same on every rank.
"""

from collections.abc import Iterable

import torch

from psrt.torch import _compat
from psrt.torch._paces.outer_weights import ByParameter, OuterWeights, own_part


class ShownWeights(OuterWeights):
    def __init__(self, lr: float, momentum: float) -> None:
        super().__init__(lr, momentum)
        self._others: ByParameter = {}  # whichever the parameters do not hold
        self.is_showing = False

    def own(self, parameter: torch.Tensor) -> torch.Tensor:
        return self._others[parameter] if self.is_showing else own_part(parameter)

    def shown(self, parameter: torch.Tensor) -> torch.Tensor:
        return own_part(parameter) if self.is_showing else self._others.get(parameter, own_part(parameter))

    def show(self, is_showing: bool) -> bool:
        """Whether that changed the parameters. Own weights keep the original memory, whose address a graph may hold."""
        if is_showing == self.is_showing or not self._others:
            return False
        for parameter, other in self._others.items():
            if _compat.is_dtensor(parameter):  # FSDP keeps views of it
                self._others[parameter] = own_part(parameter).clone()
                own_part(parameter).data.copy_(other)
            else:
                self._others[parameter], parameter.data = parameter.data, other
        self.is_showing = is_showing
        return True

    def begin(self, parameters: Iterable[torch.Tensor], has_progress: bool) -> None:
        super().begin(parameters, has_progress=False)
        self._others = {parameter: own_part(parameter).clone() for parameter in self.anchors}

    def end(self) -> None:
        """The parameters keep what they show."""
        super().end()
        for parameter in self._others:
            self.own(parameter).data.copy_(self.shown(parameter))
        self.show(False)
        self._others = {}

    def were_replaced(self) -> bool:
        return not all(torch.equal(self.shown(p), anchor.to(p.dtype)) for p, anchor in self.anchors.items())

    def take_step(self, parameter: torch.Tensor, change: torch.Tensor, with_momentum: bool, keeps_base: bool) -> None:
        """What the script has done to the shown weights, such as clamping them, it has done to the anchors."""
        anchor, shown = self.anchors[parameter], self.shown(parameter).data
        if keeps_base:
            self._keep_base(parameter)
        anchor.copy_(shown if anchor.dtype == shown.dtype else anchor.where(anchor.to(shown.dtype) == shown, shown))
        super().take_step(parameter, change, with_momentum, keeps_base)
        shown.copy_(anchor)

    def show_anchors(self) -> None:
        for parameter in self._others:
            self.shown(parameter).data.copy_(self.anchors[parameter])
