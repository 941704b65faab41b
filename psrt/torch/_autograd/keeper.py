"""What a parameter holds for psrt.

Held by torch's hooks or a global table, it would keep a dropped model alive.
"""

from collections import OrderedDict
from typing import Any, TypeVar

import torch

Kept = TypeVar("Kept", bound="Keeper")


class Keeper:
    def give_to(self, parameter: torch.Tensor) -> None:
        vars(parameter)[f"_psrt{type(self).__name__}"] = self

    @classmethod
    def of(cls: type[Kept], parameter: torch.Tensor) -> Kept | None:
        kept = vars(parameter).get(f"_psrt{cls.__name__}")
        return kept if isinstance(kept, cls) else None

    @classmethod
    def take_from(cls: type[Kept], parameter: torch.Tensor) -> Kept | None:
        kept = vars(parameter).pop(f"_psrt{cls.__name__}", None)
        return kept if isinstance(kept, cls) else None

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved parameter loads without psrt, and with `weights_only`."""
        return OrderedDict, ()
