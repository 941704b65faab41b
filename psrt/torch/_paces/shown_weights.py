"""For a script that does not know of local steps: the parameters hold this worker's own weights only while it trains.

In between they show the anchors, so whatever the script evaluates or saves is the same on every rank.
"""

from collections.abc import Iterable

import torch

from psrt.torch import _compat
from psrt.torch._paces.masters import Masters
from psrt.torch._paces.outer_weights import ByParameter, OuterWeights, own_part
from psrt.torch._replica.digests import digest_of_all, digests

_SAMPLED_TENSORS, _SAMPLED_ROWS = 8, 4


def _first_rows(parameter: torch.Tensor) -> torch.Tensor:
    return torch.atleast_1d(own_part(parameter))[:_SAMPLED_ROWS]


class ShownWeights(OuterWeights):
    def __init__(self, lr: float, momentum: float, masters: Masters) -> None:
        super().__init__(lr, momentum, masters)
        self._others: ByParameter = {}  # whichever the parameters do not hold
        self.is_showing = self.were_edited = False
        self._versions: list[int] = []
        self._sample: ByParameter = {}  # of the parameters, when they were last swapped

    def own(self, parameter: torch.Tensor) -> torch.Tensor:
        return self._others[parameter] if self.is_showing else own_part(parameter)

    def shown(self, parameter: torch.Tensor) -> torch.Tensor:
        return own_part(parameter) if self.is_showing else self._others.get(parameter, own_part(parameter))

    def show(self, is_showing: bool) -> bool:
        """Whether that changed the parameters. Own weights keep the original memory, whose address a graph may hold."""
        if is_showing == self.is_showing or not self._others:
            return False
        if self.is_showing:
            for parameter, version in zip(self._others, self._versions, strict=True):
                if _compat.version_of(parameter) != version:  # an edit through `.data` waits for the next round
                    self._take_edit(parameter)
        for parameter, other in self._others.items():
            if _compat.is_dtensor(parameter):  # FSDP keeps views of it
                self._others[parameter] = own_part(parameter).clone()
                own_part(parameter).data.copy_(other)
            else:
                self._others[parameter], parameter.data = parameter.data, other
        self.is_showing = is_showing
        self._remember_parameters()
        return True

    def _remember_parameters(self) -> None:
        self._versions = list(map(_compat.version_of, self._others))
        sampled = list(self._others)[:: 1 + len(self._others) // _SAMPLED_TENSORS]
        self._sample = {parameter: _first_rows(parameter).clone() for parameter in sampled}

    @property
    def are_overwritten(self) -> bool:
        """Whether the script has put other weights in the parameters, which it will want to take back out."""
        return not all(torch.equal(_first_rows(parameter), rows) for parameter, rows in self._sample.items())

    def _take_edit(self, parameter: torch.Tensor) -> None:
        edit = self.shown(parameter) - self.anchors[parameter].to(parameter.dtype)
        self.own(parameter).add_(edit)
        if parameter in self.bases:
            self.bases[parameter].add_(edit)
        self._anchor_shown(parameter)

    def _anchor_shown(self, parameter: torch.Tensor) -> None:
        anchor, shown = self.anchors[parameter], self.shown(parameter)
        if not torch.equal(rounded := anchor.to(shown.dtype), shown):
            self.were_edited = True
            anchor.copy_(anchor.where(rounded == shown, shown))

    def digest(self, parameters: Iterable[torch.Tensor]) -> int:
        return digest_of_all(digests(list(map(self.shown, parameters))))

    def begin(self, parameters: Iterable[torch.Tensor], has_progress: bool) -> None:
        super().begin(parameters, has_progress=False)
        self._others = {parameter: own_part(parameter).clone() for parameter in self.anchors}
        self._remember_parameters()

    def end(self) -> None:
        """The parameters keep what they show."""
        super().end()
        for parameter in self._others:
            self.own(parameter).data.copy_(self.shown(parameter))
        self._remember_parameters()
        self.show(False)
        self._others, self._sample, self.were_edited = {}, {}, False

    def take_step(self, parameter: torch.Tensor, change: torch.Tensor, with_momentum: bool, keeps_base: bool) -> None:
        """What the script has done to the shown weights, such as clamping them, it has done to the anchors."""
        if keeps_base:
            self._keep_base(parameter)
        self._anchor_shown(parameter)
        super().take_step(parameter, change, with_momentum, keeps_base)
        self.shown(parameter).data.copy_(self.anchors[parameter])

    def show_anchors(self) -> None:
        for parameter in self._others:
            self.shown(parameter).data.copy_(self.anchors[parameter])
