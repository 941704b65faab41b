"""Seeing the callbacks that are added to futures."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from psrt.torch._patches.patching import Original, around, once


@once
def intercept(add: Callable[[Any, Original, Original], Any]) -> None:
    """`add` gets a future, a callback for it, and the function that adds one."""
    for name in ("then", "add_done_callback"):
        around(torch._C.Future, name)(
            lambda own, future, callback: add(future, callback, functools.partial(own, future))
        )
