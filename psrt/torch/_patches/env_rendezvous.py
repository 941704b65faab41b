"""The handler of `env://`, which torch's registry does not let anyone replace."""

import functools
import importlib

from psrt.torch._patches.patching import Original, once, undoers


@once
def install(handler: Original) -> None:
    """It gets torch's own as a first argument."""
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    undoers.append(functools.partial(handlers.update, env=handlers["env"]))
    handlers["env"] = functools.partial(handler, handlers["env"])
