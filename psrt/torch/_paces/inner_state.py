"""The state of the script's own optimizers, which must be the same wherever all ranks apply the same gradients."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch

from psrt.torch import _compat
from psrt.torch._c10d.broadcasts import copy_object
from psrt.torch._paces.hyperparameters import in_form_of, plain_numbers
from psrt.torch._replica.copies import fingerprints, first_alive
from psrt.torch._replica.digests import ballot, digest_of_all, disputed
from psrt.torch._replica.table import Table


def learning_rates(optimizers: Iterable[torch.optim.Optimizer]) -> list[Any]:
    return [plain_numbers(group.get("lr")) for optimizer in optimizers for group in optimizer.param_groups]


def share_inner_state(table: Table, optimizer: torch.optim.Optimizer, with_groups: bool) -> None:
    """Sends the first rank's, unless all have it. Groups may hold running numbers beside the hyperparameters."""
    parameters, name = table.in_name_order(), f"{table.prefix} (inner state)"
    groups = optimizer.param_groups if with_groups else []
    numbers = [
        {key: plain_numbers(value) for key, value in group.items() if key not in ("params", "lr")} for group in groups
    ]
    own = [optimizer.state.get(parameter) or None for parameter in parameters], numbers
    tensors = [leaf for leaf in _compat.tree_leaves(own) if torch.is_tensor(leaf)]
    rest = [leaf for leaf in _compat.tree_leaves(own) if isinstance(leaf, int | float)]
    digest = digest_of_all([zlib.crc32(repr(rest).encode()), *fingerprints(tensors)])
    if not any(disputed(table.group.vote(f"{name} (digest)", ballot([digest])).wait())):
        return
    states, numbers = copy_object(lambda: own, table.group, first_alive(table.group), name, parameters)
    for parameter, state in zip(parameters, states, strict=True):
        optimizer.state.pop(parameter, None)
        if state is not None:
            optimizer.state[parameter] = state
    for group, values in zip(groups, numbers, strict=True):
        differing = (
            key for key in values.keys() & group.keys() if values[key] not in (None, plain_numbers(group[key]))
        )
        group.update({key: in_form_of(group[key], values[key]) for key in differing})
