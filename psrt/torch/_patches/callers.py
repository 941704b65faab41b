"""Where torch gives no sign of what it is doing but the function that is running."""

import functools
import threading
import types

from psrt.torch import _compat
from psrt.torch._patches.patching import require
from psrt_autoload.imports import when_imported


@functools.cache
def _require_on_import(module: str, function: str) -> None:
    when_imported(module, lambda imported: require(imported, function))


def frame_of(module: str, function: str) -> types.FrameType | None:
    """None unless it is among the callers. Raises if torch has renamed it."""
    _require_on_import(module, function)
    return _compat.frame_named(module, function)


def is_checkpoint_thread() -> bool:
    """`async_save` makes its calls there, while the training thread goes on with its own."""
    is_main = threading.current_thread() is threading.main_thread()
    return not is_main and bool(frame_of("torch.distributed.checkpoint.state_dict_saver", "save"))


@_compat.untraced
def is_priming_optimizer() -> bool:
    """To create an optimizer's state, the checkpoint helpers take one step with zero gradients."""
    return bool(frame_of("torch.distributed.checkpoint.state_dict", "_init_optim_state"))
