"""A newcomer's way into a run of local steps. It takes part in rounds at once, and the weights follow."""

from collections.abc import Iterable
from typing import Any

import torch

from psrt.errors import SetupError
from psrt.torch._paces.local_steps import LocalStepsPacer
from psrt.torch._paces.pacer import Pacer
from psrt.torch._replica.table import Table


def _outline(table: Table, parameters: Iterable[torch.Tensor]) -> set[tuple[str, tuple[int, ...]]]:
    return {(table.own_name(parameter), tuple(parameter.shape)) for parameter in parameters}


def position_of(pacer: LocalStepsPacer) -> dict[str, Any]:
    """While all ranks have paused."""
    rounds = pacer.driver.rounds
    return {
        "pace": pacer.describe(),
        "parameters": _outline(pacer.table, pacer.parameters),
        "choice": (pacer.planned, pacer.is_apart),
        "rounds": (rounds.schedule, rounds.clock, rounds.pushed),
        "counts": (pacer.runs, pacer.rounds, pacer.earlier_steps),
    }


def take_position(pacer: Pacer[Any] | None, position: dict[str, Any]) -> None:
    refusal = "this worker cannot enter the run"
    if not isinstance(pacer, LocalStepsPacer) or position["pace"] != pacer.describe():
        own = pacer.describe() if pacer else "no pace"
        raise SetupError(f"{refusal}: the job trains with {position['pace']}, and this worker with {own}")
    parameters, rounds, outer = pacer.table.trained(), pacer.driver.rounds, pacer.outer
    for name, shape in sorted(_outline(pacer.table, parameters) ^ position["parameters"]):
        trainer = "the job" if (name, shape) in position["parameters"] else "this worker"
        raise SetupError(f"{refusal}: only {trainer} trains {name!r} of shape {list(shape)}")
    pacer.stop()
    pacer.outer_steps.clear()
    pacer.planned, pacer.is_apart = position["choice"]
    rounds.schedule, rounds.clock, rounds.pushed = position["rounds"]
    pacer.runs, pacer.rounds, pacer.earlier_steps = position["counts"]
    outer.anchors, outer.momenta, pacer.progress = {}, {}, {}
    outer.begin(parameters, has_progress=False)
    for anchor in outer.anchors.values():
        anchor.zero_()
    pacer.enter(parameters)
    with pacer.driver.updating():
        rounds.set_joining(True)


def weights_of(pacer: LocalStepsPacer) -> dict[str, Any]:
    """The inner optimizer's moments are each worker's own, and twice the size, so they stay behind."""
    outer, groups = pacer.outer, pacer.alive_optimizers()[0].param_groups
    return {
        "starts": [{"anchor": outer.anchors[p], "momentum": outer.momenta.get(p)} for p in pacer.parameters],
        "groups": [{k: v for k, v in group.items() if k not in ("params", "param_names")} for group in groups],
    }


def take_weights(pacer: LocalStepsPacer, weights: dict[str, Any]) -> None:
    with pacer.driver.held():
        starts = dict(zip(pacer.parameters, weights["starts"], strict=True))
        for index, fragment in enumerate(pacer.fragments):
            for parameter in fragment:
                pacer.outer.add_start(parameter, starts[parameter], pacer.outer_steps[index])
        pacer.outer.reset(pacer.parameters)
        for group, settings in zip(pacer.alive_optimizers()[0].param_groups, weights["groups"], strict=True):
            group.update(settings)
        pacer.jump_to_job()
        pacer.pushed_at_welcome, pacer.may_regroup = pacer.driver.rounds.pushed, True
