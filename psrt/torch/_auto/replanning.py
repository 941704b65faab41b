"""compression="auto": measures the job as it trains, plans, and switches every rank at the same step."""

import dataclasses
import math
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from psrt.compression.small_tensors import min_bytes_by_cost
from psrt.compression.spec import parse_spec
from psrt.errors import SetupError
from psrt.log import logger
from psrt.planner.goal import Goal
from psrt.planner.plan import Plan, PlannedTensor
from psrt.planner.planner import Planner, on_cpu, without_stalls
from psrt.planner.profile import Cluster, Hardware, Profile
from psrt.tables import duration
from psrt.torch import _compat
from psrt.torch._auto.contest import CHANCE, Contest, say
from psrt.torch._auto.step_clock import STEPS_KEPT, StepClock
from psrt.torch._auto.survey import Speeds, Survey
from psrt.torch._c10d.handle import Handle
from psrt.torch._codecs.choice import Choice, rules_by_name
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._gradients.summary import LOSSY

_WARM_UP_STEPS = 2  # DDP rebuilds its buckets after the first
_STEP_DRIFT = 1.15  # a change in the step's time that is worth a look at the network
_BANDWIDTH_DRIFT = 1.25  # and one in the bandwidth that is worth a new plan
# Seconds of training for each second of probing. A faster link need not show in the steps, so look anyway.
_PATIENCE_AFTER_DRIFT, _PATIENCE = 10, 200
_FIRST_PRIORITY = 1 << 40


def _differs(one: float, other: float, factor: float) -> bool:
    return max(one, other) > factor * min(one, other)


def _is_lossy(plan: Plan) -> bool:
    return not {"none", "sparse"} >= {spec.partition(":")[0] for spec in plan.codecs.values()}


class Auto:
    """Each step carries a ballot, on which any rank may ask for a survey. So no rank relies on its own step count."""

    def __init__(self, gradients: Gradients, goal: Goal, switch: Callable[[Gradients, Choice], None]) -> None:
        self._gradients = gradients
        self._goal, self._switch = goal, switch
        self._specs = ["none", *goal.codecs, *map(on_cpu, goal.codecs)]
        self._clock = StepClock(gradients.group.engine.meter)
        self._ballot: Handle[torch.Tensor] | None = None
        self._steps = 0
        self._speeds: Speeds | None = None
        self._contest: Contest | None = None
        self._ready_alone: dict[str, float] = {}
        self._usual_step = self._surveyed_at = self._probe_seconds = 0.0
        self._roster = gradients.group.engine.observer.roster
        self.profile: Profile | None = None
        self.plan: Plan | None = None

    @property
    def times_backward_alone(self) -> bool:
        """Beside the exchange, the script's own collectives wait for the link, and a CPU's backward for the cores."""
        return self.plan is None and self._steps >= _WARM_UP_STEPS

    def await_backward(self) -> None:
        self._clock.await_device()

    def on_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        self._clock.on_gradients(parameters)
        if self._ballot is None and self._contest is None:
            self._ballot = self._vote(self._wants_survey())

    def _vote(self, wish: bool) -> Handle[torch.Tensor]:
        group = self._gradients.holders
        # Under DDP's join(), a rank without batches runs the hook outside backward, and its clock means nothing.
        is_ddp = self._gradients.kind == "model" and not self._gradients.shard
        present = not is_ddp or _compat.backward_pass_number() != -1
        votes = torch.tensor([present, wish], dtype=torch.int32, device="cpu")
        name = f"{self._gradients.holders_prefix}/(auto)"
        return group.start([group.reduce(name, votes, votes, "sum", priority=_FIRST_PRIORITY)], votes)

    def _wants_survey(self) -> bool:
        durations, engine = self._clock.durations(), self._gradients.group.engine
        if self.plan is None or engine.observer.roster is not self._roster:
            return len(durations) >= STEPS_KEPT - 1  # and the step that is under way
        if len(durations) < STEPS_KEPT or self._gradients.holders.position:
            return False
        drifted = _differs(statistics.median(durations), self._usual_step, _STEP_DRIFT)
        patience = _PATIENCE_AFTER_DRIFT if drifted else _PATIENCE
        return time.monotonic() - self._surveyed_at > patience * self._probe_seconds

    def on_step(self) -> None:
        ballot, self._ballot, group = self._ballot, None, self._gradients.holders
        self._clock.on_step()
        self._steps += 1
        if self._steps == _WARM_UP_STEPS:
            self._clock.restart()
        if self._contest:
            return self._continue(self._contest)
        present, wishes = ballot.wait().tolist() if ballot else (0, 0)
        # A rank that has called join() would miss the switch. Ranks learn of a death at different moments.
        if wishes and (present == len(group.members) or group.engine.config.min_workers):
            self._roster = group.engine.observer.roster
            self._usual_step = statistics.median(self._clock.durations() or [0.0])
            self._survey(Survey(self._gradients))
            self._surveyed_at = time.monotonic()
            self._clock.restart()

    def _continue(self, contest: Contest) -> None:
        if contest.count_step() and self._vote(True).wait()[0] == len(self._gradients.holders.members):
            contest.advance(Survey(self._gradients))
            self._clock.restart()
        if contest.is_over:
            self._contest, self._surveyed_at = None, time.monotonic()
        if contest.is_outdated:
            self.plan = self.profile = None

    def _reason_to_plan(self, cluster: Cluster) -> str:
        if self.profile is None:
            return f"after {self._steps} steps"
        known = self.profile.cluster
        if dataclasses.replace(cluster, bandwidth=known.bandwidth, latency=known.latency) != known:
            return "the members have changed"
        return "the bandwidth has changed" if _differs(cluster.bandwidth, known.bandwidth, _BANDWIDTH_DRIFT) else ""

    def _survey(self, survey: Survey) -> None:
        gradients, started = self._gradients, time.monotonic()
        cluster, hardware = survey.network()
        self._probe_seconds = time.monotonic() - started
        reason, leads = self._reason_to_plan(cluster), gradients.holders.position == 0
        due, lacks_speeds = survey.reduce("decision", [bool(reason), not self._speeds])
        if not due:
            return
        if lacks_speeds:
            self._speeds = survey.speeds(list(dict.fromkeys(["none", "fp16", *self._goal.codecs])), self._clock.device)
        profile = self._profile(survey, cluster, hardware)
        planner = Planner(profile, self._goal) if profile else None
        # One rank plans, since CPUs may round differently.
        chosen = planner.plan().codecs if planner and leads else {}
        names = [gradients.own_name(parameter) for parameter in gradients.in_name_order()]
        numbers = survey.reduce("plan", [leads, *(self._specs.index(chosen.get(name, "none")) for name in names)])
        if planner is None or not numbers[0]:
            return
        codecs = {name: self._specs[int(number)] for name, number in zip(names, numbers[1:], strict=True)}
        self._use(codecs)
        sizes = {gradients.own_name(parameter): parameter.numel() for parameter in gradients.names}
        tensors = tuple(PlannedTensor(name, size, codecs[name]) for name, size in sizes.items())
        seconds, least = (
            (planner.seconds_of(codecs), planner.uniform_seconds("none")),
            planner.profile.min_compress_bytes,
        )
        self.profile, self.plan = profile, Plan(tensors, *seconds, min_compress_bytes=least)
        self._usual_step = self.plan.predicted_seconds or 0.0
        if leads:
            self._publish(planner.profile, self.plan, reason or "the members have changed")
        self._challenge(survey, cluster, self.plan)

    def _use(self, codecs: Mapping[str, str]) -> None:
        self._switch(self._gradients, self._gradients.choice._replace(rules=rules_by_name(codecs)))

    def _challenge(self, survey: Survey, cluster: Cluster, plan: Plan) -> None:
        if (stock := self._gradients.stock) is None:
            return
        least = survey.stock_seconds(stock, cluster)
        predicted = float(survey.reduce("predicted", [plan.predicted_seconds])[0])
        if least > CHANCE * predicted:
            return say(self._gradients, f"auto keeps its plan: {stock} would take about {duration(least)} a step")

        def use_plan(is_on: bool) -> None:
            self._use(plan.codecs if is_on else {})

        promised = predicted if _is_lossy(plan) else 0.0
        self._contest = Contest(self._gradients, stock, self._clock, use_plan, self._goal.slack, promised)

    def _profile(self, survey: Survey, cluster: Cluster, hardware: Hardware) -> Profile | None:
        gradients, (tensors, progress) = self._gradients, survey.gradients(self._clock)
        if not tensors:
            return None
        assert self._speeds is not None
        hardware = self._speeds.applied_to(hardware, self._clock.device)
        strongest = [(tensor.dtype, tensor.shape, parse_spec(self._goal.codecs[-1])) for tensor in tensors]
        least = min_bytes_by_cost(strongest, gradients.group.engine.config)
        measured = Profile(tuple(tensors), cluster, hardware, dict(self._speeds.codecs), least)
        in_use = {gradients.own_name(parameter): gradients.codec_of(parameter).spec for parameter in gradients.names}
        if self.plan is None:
            self._ready_alone = {tensor.name: tensor.ready for tensor in tensors}
        # Later steps are timed beside the exchange, so whatever they have gained may be waiting.
        alone = self._ready_alone
        later = without_stalls(measured, self._goal, in_use, progress).tensors
        capped = (dataclasses.replace(each, ready=min(each.ready, alone.get(each.name, math.inf))) for each in later)
        return dataclasses.replace(measured, tensors=tuple(capped))

    def _publish(self, profile: Profile, plan: Plan, reason: str) -> None:
        prefix, step, dense = self._gradients.holders_prefix, plan.predicted_seconds, plan.dense_seconds
        assert step is not None and dense is not None
        gain = f", against {duration(dense)} dense ({dense / step:.2f}x)" if step < dense else ""
        logger.warning(
            "%s: auto chose %s (%s: %s); it predicts %s a step%s%s",
            prefix, plan, reason, profile.cluster, duration(step), gain, f". {LOSSY}" * _is_lossy(plan),
        )  # fmt: skip
        if directory := self._gradients.group.engine.config.plan_directory:
            stem = re.sub(r"\W+", "-", prefix)
            try:
                profile.save(Path(directory, f"{stem}.profile.json"))
                plan.save(Path(directory, f"{stem}.plan.json"))
            except SetupError as error:
                logger.warning("%s; see PSRT_PLAN_DIR", error)
