"""The handler of `env://`, which torch's registry does not let anyone replace."""

import functools
import importlib

from psrt.torch._patches.patching import Original, changed, once, undoers


@once
def install(handler: Original) -> None:
    """It gets torch's own as a first argument."""
    module = importlib.import_module("torch.distributed.rendezvous")
    if "env" not in (handlers := getattr(module, "_rendezvous_handlers", None) or {}):
        raise changed(module, "_rendezvous_handlers['env']")
    undoers.append(functools.partial(handlers.update, env=handlers["env"]))
    handlers["env"] = functools.partial(handler, handlers["env"])
