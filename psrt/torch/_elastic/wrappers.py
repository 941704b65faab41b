"""What a newcomer takes over from the job's wrappers."""

from typing import Any

from psrt.torch import _compat
from psrt.torch._codecs import saved_state
from psrt.torch._codecs.choice import rules_by_name
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._optim.averager import in_layout_of


def kept_by(gradients: Gradients, with_gradients: bool) -> dict[str, Any]:
    """In lockstep it needs the gradients so far, since it may arrive between the backward passes of one step."""
    named = {gradients.own_name(parameter): parameter for parameter in gradients.names}
    return {
        "codecs": saved_state.save(gradients, own_machine_only=True),
        "lineages": {name: gradients.lineages[parameter] for name, parameter in named.items()},
        "gradients": {
            name: None if p.grad is None or not with_gradients else _compat.local_part(p.grad)
            for name, p in named.items()
        },
        "accumulation": gradients.accumulation and gradients.accumulation.state_dict(),
    }


def adopt(gradients: Gradients, kept: dict[str, Any]) -> None:
    """The others may have changed their codecs since the start."""
    codecs = {name: entry["codec"] for name, entry in kept["codecs"]["tensors"].items()}
    gradients.use(gradients.choice._replace(rules=rules_by_name(codecs)))
    saved_state.load(gradients, kept["codecs"])
    for parameter in gradients.names:
        name = gradients.own_name(parameter)
        gradients.lineages[parameter], so_far = kept["lineages"][name], kept["gradients"][name]
        parameter.grad = None if so_far is None else in_layout_of(parameter, so_far.to(parameter.device))
    if gradients.accumulation and kept["accumulation"]:
        gradients.accumulation.load_state_dict(kept["accumulation"])
