"""`dcp.load` fills only the keys that it is given, and psrt's depend on what was saved."""

from collections.abc import Callable
from typing import Any

import torch

from psrt.torch._patches.patching import Original, around, once
from psrt_autoload.imports import when_imported


@once
def before_loading(prepare: Callable[[Any, list[tuple[Any, ...]]], None], keys: frozenset[str]) -> None:
    """`prepare` gets the dictionary to fill, and for each value stored under those keys its path and room for it."""

    def set_up(original: Original, self: Any, state_dict: Any, metadata: Any = None, *a: Any, **k: Any) -> None:
        if self.flatten_state_dict and isinstance(getattr(metadata, "planner_data", None), dict):
            stored = metadata.state_dict_metadata
            paths = ((path, stored[key]) for key, path in metadata.planner_data.items() if key in stored)
            prepare(state_dict, [(*path, _room_for(value)) for path, value in paths if not keys.isdisjoint(path)])
        original(self, state_dict, metadata, *a, **k)

    when_imported(
        "torch.distributed.checkpoint.default_planner",
        lambda module: around(module.DefaultLoadPlanner, "set_up_planner", "self state_dict metadata")(set_up),
    )


def _room_for(described: Any) -> torch.Tensor | None:
    is_tensor = hasattr(described, "properties")
    return torch.empty(described.size, dtype=described.properties.dtype, device="cpu") if is_tensor else None
