"""What a newcomer takes over from the job's wrappers."""

from typing import Any

from psrt.torch import _compat
from psrt.torch._replica import codec_state
from psrt.torch._runtime.buffers import in_layout_of
from psrt.torch._synchronizer.synchronizer import Synchronizer


def kept_by(owner: Synchronizer, with_gradients: bool) -> dict[str, Any]:
    """In lockstep it needs the gradients so far, since it may arrive between the backward passes of one step."""
    table, named = owner.table, owner.table.named()
    return {
        "codecs": codec_state.save(table, own_machine_only=True),
        "min_bytes": table.choice.min_bytes,
        "lineages": {name: table.lineages[parameter] for name, parameter in named.items()},
        "gradients": {
            name: None if p.grad is None or not with_gradients else _compat.local_part(p.grad)
            for name, p in named.items()
        },
        "accumulation": owner.averager and owner.averager.state_dict(),
    }


def adopt(owner: Synchronizer, kept: dict[str, Any]) -> None:
    """The others may have changed their codecs since the start."""
    table = owner.table
    table.use(table.choice._replace(rules=codec_state.codecs_in(table, kept["codecs"]), min_bytes=kept["min_bytes"]))
    codec_state.load(table, kept["codecs"])
    for parameter in table.names:
        name = table.own_name(parameter)
        table.lineages[parameter], so_far = kept["lineages"][name], kept["gradients"][name]
        parameter.grad = None if so_far is None else in_layout_of(parameter, so_far.to(parameter.device))
    if owner.averager and kept["accumulation"]:
        owner.averager.load_state_dict(kept["accumulation"])
