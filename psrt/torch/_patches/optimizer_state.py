"""Seeing an optimizer's `state_dict()` saved or loaded. Some never call torch's method, or run its hooks."""

import inspect
from collections.abc import Callable
from typing import Any

from psrt.torch._patches.patching import Original, around, once

Callback = Callable[[Any, Any], None]  # gets the optimizer and the dictionary


def after_saving(kind: type, callback: Callback) -> None:
    _watch(next(base for base in kind.__mro__ if "state_dict" in vars(base)), "state_dict", callback)


def after_loading(kind: type, callback: Callback) -> None:
    _watch(next(base for base in kind.__mro__ if "load_state_dict" in vars(base)), "load_state_dict", callback)


@once
def _watch(owner: type, name: str, callback: Callback) -> None:
    def watched(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if isinstance(state := result if name == "state_dict" else (*args, *kwargs.values())[0], dict):
            callback(self, state)
        return result

    if inspect.isfunction(vars(owner)[name]):
        around(owner, name)(watched)
