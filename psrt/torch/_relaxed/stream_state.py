"""The state of local steps in an optimizer's `state_dict()`. docs/checkpoints.md has the format."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from psrt.torch._relaxed.outer_weights import ByParameter, wide_copy
from psrt.torch._relaxed.pacer import by_parameter
from psrt.worker.relaxed.schedule import Schedule

if TYPE_CHECKING:
    from psrt.torch._relaxed.local_steps import LocalStepsPacer

STREAM_VERSION = 2  # a reader of version 1 would miss the progress that is in the bases


def save_without_rounds(pacer: "LocalStepsPacer") -> dict[str, Any]:
    """Those under way will never end, so a run that loads this starts from the worker's own weights."""
    held = pacer.outer.momenta
    momenta = {index: held[parameter] for index, parameter in enumerate(pacer.gradients.names) if parameter in held}
    shard = {"shard": pacer.gradients.shard} if pacer.gradients.shard else {}
    return {"steps": 0, "job_steps": pacer.job_steps, "anchors": {}, "momenta": momenta, **shard}


def save(pacer: "LocalStepsPacer") -> dict[str, Any]:
    """No round may be under way."""
    stream, outer = pacer.stream, pacer.outer
    index = {parameter: index for index, parameter in enumerate(pacer.gradients.names)}

    def indexed(held: ByParameter) -> dict[int, torch.Tensor]:
        return {index[parameter]: values for parameter, values in held.items()}

    state = {
        "steps": stream.clock - stream.schedule.leaves_at(stream.pushed - 1),
        "job_steps": pacer.job_steps,
        "anchors": indexed(outer.anchors),
        "momenta": indexed(outer.momenta),
    }
    if pacer.gradients.shard:
        state["shard"] = pacer.gradients.shard
    if stream.schedule[1:] == Schedule(1)[1:] and not (outer.bases or pacer.pace.quorum or pacer.gradients.shard):
        return state
    # Tensors, since a distributed checkpoint takes lists apart.
    numbers = {
        "schedule": [*stream.schedule],
        "position": [stream.clock, stream.pushed, len(pacer.absorbed)],
        "work": [pacer.work_in([parameter]) if parameter in outer.anchors else 0 for parameter in index],
    }
    streaming = {key: torch.tensor(values, dtype=torch.int64, device="cpu") for key, values in numbers.items()}
    return {**state, **streaming, "version": STREAM_VERSION, "bases": indexed(outer.bases)}


def read(pacer: "LocalStepsPacer", state: dict[str, Any], parameters: list[torch.Tensor]) -> Callable[[], None] | None:
    """Returns what loads it, or None if it is of other shards. Raises ValueError if it does not fit."""
    if state.get("shard", "") != pacer.gradients.shard:
        pacer.gradients.log("the pace's state in the checkpoint is unused, since the model was sharded in another way")
        return None
    anchors, momenta, bases = (by_parameter(state.get(key, {}), parameters) for key in ("anchors", "momenta", "bases"))
    work = state["work"].tolist() if "work" in state else [state["steps"]] * len(parameters)

    def load() -> None:
        stream, outer = pacer.stream, pacer.outer
        outer.anchors, outer.momenta = ({p: wide_copy(t, p) for p, t in held.items()} for held in (anchors, momenta))
        outer.bases = {p: base.detach().to(p.device, p.dtype, copy=True) for p, base in bases.items()}
        pacer.steps = max(work, default=0)
        unsent = dict(zip(parameters, work, strict=False))
        pacer.counted = {parameter: pacer.steps - unsent.get(parameter, 0) for parameter in pacer.gradients.names}
        pacer.rewind(min(pacer.steps, pacer.pace.steps - 1))
        if "schedule" in state and pacer.resumes(schedule := Schedule(*state["schedule"].tolist()), len(anchors)):
            stream.schedule, (stream.clock, stream.pushed, absorbed) = schedule, state["position"].tolist()
            pacer.absorbed.extend(range(stream.pushed - absorbed, stream.pushed))
        pacer.earlier_steps = state.get("job_steps", state["rounds"] * pacer.pace.steps + state["steps"]) - stream.clock

    return load
