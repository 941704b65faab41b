"""Local steps in a `state_dict()`. docs/checkpoints.md has the format."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from psrt.sync.schedule import Schedule
from psrt.torch._paces.local_steps import LocalStepsPacer
from psrt.torch._paces.outer_weights import ByParameter, wide_copy
from psrt.torch._paces.pacer import by_parameter
from psrt.torch._paces.shown_weights import ShownWeights


class SavedLocalSteps(LocalStepsPacer):
    def state_dict(self, is_for_all: bool) -> dict[str, Any]:
        outer, rounds = self.outer, self.driver.rounds
        index = {parameter: index for index, parameter in enumerate(self.table.names)}

        def indexed(held: ByParameter) -> dict[int, torch.Tensor]:
            return {index[parameter]: values for parameter, values in held.items()}

        def whole_numbers(values: Iterable[int]) -> torch.Tensor:
            return torch.tensor(list(values), dtype=torch.int64, device="cpu")  # a distributed checkpoint splits lists

        state = {**super().state_dict(is_for_all), "job_steps": self.job_steps, "momenta": indexed(outer.momenta)}
        if self.engine.failed:  # its rounds will never end, so a run that loads this starts from the saved weights
            return state
        self.settle()
        with self.driver.held():
            state["work"] = whole_numbers(
                self.work_in([p]) if p in outer.anchors or p in self.progress else 0 for p in index
            )
            if self.progress or not self.driver.is_running or self.in_lockstep:
                state["progress"] = indexed(self.progress)
            elif isinstance(outer, ShownWeights):  # the rounds that have yet to land are in this worker's progress only
                state["progress"] = indexed({p: outer.own(p) - outer.shown(p) for p in self.parameters})
                state["work"] = state["work"].clamp(min=1)
            elif is_for_all:
                state["progress"] = indexed({p: outer.own(p) - outer.base(p) for p in self.parameters})
            if not self.table.is_model:
                state["anchors"] = indexed(outer.anchors)
            if not (state.get("progress") or self.table.is_model):
                state |= {"bases": indexed(outer.bases), "schedule": whole_numbers(rounds.schedule)}
                state["position"] = whole_numbers([rounds.clock, rounds.pushed, len(self.unlanded)])
        return state

    def load_state_dict(self, state: Mapping[str, Any], parameters: list[torch.Tensor]) -> None:
        held = (by_parameter(state.get(key, {}), parameters) for key in ("anchors", "momenta", "bases", "progress"))
        anchors, momenta, bases, progress = held
        # Version 1 had one count of unsent steps, and none of the job's.
        steps = state.get("steps", 0)
        work = state["work"].tolist() if "work" in state else [steps] * len(parameters)
        job_steps = state.get("job_steps", state["rounds"] * self.pace.steps + steps)
        outer, rounds = self.outer, self.driver.rounds
        self.stop()
        self.rounds, self.steps = state["rounds"], max(work, default=0)
        outer.anchors, outer.momenta = ({p: wide_copy(t, p) for p, t in each.items()} for each in (anchors, momenta))
        outer.bases, self.progress = (
            {p: t.detach().to(p.device, p.dtype, copy=True) for p, t in each.items()} for each in (bases, progress)
        )
        unsent = dict(zip(parameters, work, strict=False))
        self.counted = {parameter: self.steps - unsent.get(parameter, 0) for parameter in self.table.names}
        self.rewind(self.steps)
        own = rounds.schedule._replace(fragments=min(rounds.schedule.fragments, len(anchors)))
        saved = Schedule(*state["schedule"].tolist()) if "schedule" in state and not self.is_tuned else None
        if saved and saved._replace(fragments=min(saved.fragments, len(anchors)))[:3] == own[:3]:
            rounds.schedule, (rounds.clock, rounds.pushed, unlanded) = saved, state["position"].tolist()
            self.unlanded.extend(range(rounds.pushed - unlanded, rounds.pushed))
        self.earlier_steps = job_steps - rounds.clock
        if momenta and not outer.momentum:
            self.table.log("the checkpoint's outer momentum is unused: to keep it, give LocalSteps lr= and momentum=")
