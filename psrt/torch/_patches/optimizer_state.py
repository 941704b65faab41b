"""Seeing an optimizer's `state_dict()` saved or loaded. Some never call torch's method, or run its hooks."""

import inspect
from collections.abc import Callable
from typing import Any

from psrt.torch._patches.patching import Original, around, once, require

Callback = Callable[[Any, Any], None]  # gets the optimizer and the dictionary


def after_saving(kind: type, callback: Callback) -> None:
    _watch(_owner(kind, "state_dict"), "state_dict", callback)


def after_loading(kind: type, callback: Callback) -> None:
    _watch(_owner(kind, "load_state_dict"), "load_state_dict", callback)


def _owner(kind: type, name: str) -> type:
    require(kind, name)
    return next(base for base in kind.__mro__ if name in vars(base))


@once
def _watch(owner: type, name: str, callback: Callback) -> None:
    def watched(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if isinstance(state := result if name == "state_dict" else (*args, *kwargs.values())[0], dict):
            callback(self, state)
        return result

    if inspect.isfunction(vars(owner)[name]):
        around(owner, name)(watched)
