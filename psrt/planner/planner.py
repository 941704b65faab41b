"""From a profile and a goal to a plan, and to what any other plan would take."""

import dataclasses
import math
from collections.abc import Mapping

import numpy as np

from psrt.compression.spec import parse_spec
from psrt.planner import speeds
from psrt.planner.costs import CostModel, Costs, Option
from psrt.planner.goal import STEPS_PER_ERROR, Goal
from psrt.planner.plan import Plan, PlannedTensor
from psrt.planner.profile import Profile
from psrt.planner.search import Search
from psrt.planner.timeline import Choices, Timeline, step_seconds


def with_speeds(profile: Profile, *specs: str) -> Profile:
    """Adds those that the profile lacks: assumed for the usual codecs, and measured on this CPU for others."""
    lacking = [spec for spec in ("none", *specs) if spec not in profile.codecs]
    added = {spec: speeds.ASSUMED.get(spec) or speeds.measure(spec) for spec in lacking}
    return dataclasses.replace(profile, codecs=profile.codecs | added) if added else profile


def on_cpu(spec: str) -> str:
    if parse_spec(spec).values["device"] == "cpu":
        return spec
    return parse_spec(f"{spec}{',' if ':' in spec else ':'}device=cpu").spec


class Planner:
    def __init__(self, profile: Profile, goal: Goal, before_reduction: bool = False) -> None:
        """With `before_reduction`, choices may include what psrt cannot run, and `to_plan` refuses those."""
        goal = goal.down_to(profile.least_bits, profile.cluster.machines)
        self.profile, self.goal = with_speeds(profile, *goal.codecs), goal
        self.ready = np.array([tensor.ready for tensor in profile.tensors])
        self._model = CostModel(self.profile)
        self.options = [Option()]
        for codec in goal.codecs:
            self.options.append(Option(codec, self._devices(codec)[0]))
            if before_reduction and profile.cluster.gpus > 1 and self._devices(codec)[0]:
                self.options.append(Option(codec, on_gpu=True, before_reduction=True))
        self._usual_options = len(self.options)
        self.options += [Option(codec, on_gpu) for codec in goal.codecs for on_gpu in self._devices(codec)[1:]]
        movable = np.any([self._model.payloads(option.codec)[0] for option in self.options], axis=0)
        self.timeline = Timeline(self.ready, self._model.table(self.options), np.flatnonzero(movable))

    def _search(self, timeline: Timeline, price: float = STEPS_PER_ERROR) -> Search:
        return Search(timeline, self._model.payloads("none")[1], self.goal.error, price)

    def cost(self, choices: Choices) -> float:
        """The seconds in which it gains what one uncompressed step gains."""
        return self.timeline.cost(choices, STEPS_PER_ERROR)

    def fastest_seconds(self) -> float:
        """The shortest step within the error budget."""
        return self.timeline.seconds(self._search(self.timeline, price=0).cheapest())

    def _devices(self, spec: str) -> tuple[bool, ...]:
        """Whether on the GPU, with the runtime's default first."""
        has_kernels = self.profile.hardware.device == "cuda" and self.profile.codecs[spec].gpu is not None
        return (
            (True, False) if has_kernels and spec != "none" and parse_spec(spec).values["device"] != "cpu" else (False,)
        )

    def choose(self) -> Choices:
        """Codecs leave the GPU only for a clear gain, since the script needs the host's cores and bus as well."""
        anywhere = self._search(self.timeline).mildest(self.goal.slack)
        if anywhere.max() < self._usual_options:
            return anywhere
        timeline = Timeline(self.ready, self._model.table(self.options[: self._usual_options]), self.timeline.movable)
        search = self._search(timeline)
        is_close = self.cost(search.cheapest()) <= (1 + self.goal.slack) * self.cost(anywhere)
        return search.mildest(self.goal.slack) if is_close else anywhere

    def plan(self) -> Plan:
        return self.to_plan(self.choose())

    def to_plan(self, choices: Choices) -> Plan:
        tensors = []
        for index, tensor in enumerate(self.profile.tensors):
            option = self.options[choices[index]]
            if option.before_reduction:
                raise ValueError("psrt compresses only after the reduction inside a machine")
            spec = self._spec(option) if self._model.payloads(option.codec)[0][index] else "none"
            tensors.append(PlannedTensor(tensor.name, math.prod(tensor.shape), spec))
        seconds = self.timeline.seconds(choices), self.uniform_seconds("none")
        return Plan(tuple(tensors), *seconds, min_compress_bytes=self.profile.min_compress_bytes)

    def _spec(self, option: Option) -> str:
        return option.codec if option.on_gpu == self._devices(option.codec)[0] else on_cpu(option.codec)

    def choices_of(self, codecs: Mapping[str, str]) -> Choices:
        """For the codecs of a plan that was made for the same goal."""
        index_of = {self._spec(option): index for index, option in reversed(list(enumerate(self.options)))}
        return np.array([index_of.get(codecs.get(tensor.name, "none"), 0) for tensor in self.profile.tensors], np.intp)

    def seconds_of(self, codecs: Mapping[str, str]) -> float:
        return self.timeline.seconds(self.choices_of(codecs))

    def uniform_costs(self, spec: str) -> Costs:
        """As `compression=spec` would run. The profile must have the codec's speeds."""
        return self._model.of(Option(spec, self._devices(spec)[0]))

    def uniform_seconds(self, spec: str) -> float:
        return step_seconds(self.ready, self.uniform_costs(spec))

    def free_seconds(self) -> float:
        """With the smallest payloads, and codecs that take no time. No plan can be faster."""
        costs = [self._model.of(option, free=True) for option in self.options]
        return step_seconds(self.ready, Costs(*(np.min(columns, axis=0) for columns in zip(*costs, strict=True))))


def without_stalls(measured: Profile, goal: Goal, codecs: Mapping[str, str], progress: Mapping[str, float]) -> Profile:
    """Takes out of ready times what the exchange cost backward. `progress` is how much of it was over by each."""
    planner = Planner(measured, goal)
    stalled = planner.timeline.costs(planner.choices_of(codecs)).stall.sum()
    times = np.array([max(t.ready - stalled * progress[t.name], t.ready / 2) for t in measured.tensors])
    rising = zip(measured.tensors, np.maximum.accumulate(times).tolist(), strict=True)
    return dataclasses.replace(measured, tensors=tuple(dataclasses.replace(t, ready=ready) for t, ready in rising))
