"""A newcomer's way into a run of local steps. It takes part in rounds at once, and the weights follow."""

from typing import Any

import torch

from psrt.torch._relaxed import lockstep
from psrt.torch._relaxed.local_steps import LocalStepsPacer
from psrt.torch._relaxed.outer_weights import own_part
from psrt.torch._relaxed.pacer import Pacer


def position_of(pacer: LocalStepsPacer) -> dict[str, Any]:
    """While all ranks have paused."""
    stream = pacer.stream
    return {
        "pace": pacer.describe(),
        "parameters": [(pacer.gradients.own_name(p), tuple(p.shape)) for p in pacer.parameters],
        "choice": pacer.choice_for_newcomers(),
        "stream": (stream.schedule, stream.clock, stream.pushed),
        "counts": (pacer.runs, pacer.rounds, pacer.earlier_steps),
    }


def objection_to(pacer: Pacer[Any], parameters: list[torch.Tensor], position: dict[str, Any]) -> str | None:
    if position["pace"] != pacer.describe():
        return f"the job trains with {position['pace']}, and this worker with {pacer.describe()}"
    own = [(pacer.gradients.own_name(parameter), tuple(parameter.shape)) for parameter in parameters]
    if odd := sorted(set(own) ^ set(position["parameters"])):
        return f"only {'this worker' if odd[0] in own else 'the job'} trains {odd[0][0]!r} of shape {list(odd[0][1])}"
    return None


def take_position(pacer: LocalStepsPacer, parameters: list[torch.Tensor], position: dict[str, Any]) -> None:
    stream, outer = pacer.stream, pacer.outer
    pacer.take_choice(position["choice"])
    pacer.absorbed.clear()
    pacer.outer_steps.clear()
    pacer.wishes.clear()
    stream.log.clear()
    stream.schedule, stream.clock, stream.pushed = position["stream"]
    pacer.runs, pacer.rounds, pacer.earlier_steps = position["counts"]
    outer.anchors, outer.momenta, outer.bases = {}, {}, {}
    outer.begin(parameters, has_progress=False)
    for anchor in outer.anchors.values():
        anchor.zero_()
    pacer.steps, pacer.counted, pacer.is_being_welcomed = 0, {}, True
    pacer.enter(parameters)
    stream.set_joining(True)


def weights_of(pacer: LocalStepsPacer) -> dict[str, Any]:
    """The inner optimizer's moments are each worker's own, and twice the size, so they go only where they must."""
    pacer.refresh_anchors()
    outer, optimizer = pacer.outer, pacer.optimizer
    return {
        "starts": [{"anchor": outer.anchors[p], "momentum": outer.momenta.get(p)} for p in pacer.parameters],
        "groups": [
            {k: v for k, v in group.items() if k not in ("params", "param_names")} for group in optimizer.param_groups
        ],
        "inner": [optimizer.state.get(p) for p in pacer.parameters] if pacer.in_lockstep else None,
    }


def take_weights(pacer: LocalStepsPacer, weights: dict[str, Any]) -> None:
    with pacer.at_work():
        starts = dict(zip(pacer.parameters, weights["starts"], strict=True))
        for index, fragment in enumerate(pacer.fragments):
            for parameter in fragment:
                pacer.outer.add_start(parameter, starts[parameter], pacer.outer_steps[index])
        pacer.outer.reset(pacer.parameters)
        for group, settings in zip(pacer.optimizer.param_groups, weights["groups"], strict=True):
            group.update(settings)
        if weights["inner"] is not None:
            lockstep.set_inner_state(pacer.parameters, pacer.optimizer, weights["inner"])
        pacer.is_being_welcomed = False
        pacer.catch_up()
        pacer.pushed_at_welcome = pacer.stream.pushed


def addresses_of(pacer: LocalStepsPacer) -> set[int]:
    return {own_part(parameter).data_ptr() for parameter in pacer.parameters}
