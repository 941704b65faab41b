"""pace="auto": measures the link and the step, plans, and has every rank switch at the same round."""

import dataclasses
import re
import time
from pathlib import Path
from typing import Any

import torch

from psrt.compression.codec import Codec
from psrt.compression.rules import parse_rules
from psrt.errors import SetupError
from psrt.log import logger
from psrt.planner.goal import Goal
from psrt.planner.pace import Candidate, PacePlanner, codecs_for
from psrt.planner.plan import Plan, PlannedPace, PlannedTensor
from psrt.planner.profile import Gradient, Profile
from psrt.tables import duration
from psrt.torch._auto.survey import Speeds, Survey
from psrt.torch._codecs.choice import Choice
from psrt.torch._codecs.control import switch
from psrt.torch._gradients.digests import ballot, disputed
from psrt.torch._relaxed import lockstep
from psrt.torch._relaxed.drift import Drift
from psrt.torch._relaxed.local_steps import LocalStepsPacer
from psrt.torch._relaxed.outer_weights import wide_dtype
from psrt.torch._relaxed.paces import LocalSteps
from psrt.torch._relaxed.parcels import Parcel, ParcelSender
from psrt.worker.relaxed.schedule import Schedule
from psrt.worker.relaxed.stream_rounds import Round

SURVEY = 1  # a place in the signals
_TRIAL_STEPS = 4  # taken alone, to time them
TRIAL = PlannedPace(4 * _TRIAL_STEPS)  # holds only if the ranks fail to meet after those
_WORTH_SWITCHING = 1.05
_GIVEN = "the given codecs"


def local_steps_of(pace: PlannedPace) -> LocalSteps:
    return LocalSteps(pace.steps, lr=1, momentum=0, fragments=pace.fragments, delay=pace.delay)


def first_choice(goal: Goal, parameters: list[torch.Tensor]) -> Choice:
    """Until the link is known, take it to be slow."""
    strongest = Choice(parse_rules(goal.codecs[-1]), explicit=True).fitted_to(("", p) for p in parameters)
    return strongest if goal.error == float("inf") else strongest._replace(rules=parse_rules("none"))


class AutoPacer(LocalStepsPacer):
    planned = TRIAL

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.goal: Goal | None = None  # if the codec is auto's to choose too
        self.is_replay = False
        self.chosen: Candidate | None = None
        self._drift, self._speeds = Drift(), Speeds({}, 0.0, 0.0)
        self._left_at: float | None = None
        self._has_sparse_gradients = False
        self._carried: list[lockstep.Setting] = []
        self._computed = self._inner_seconds = 0.0

    def describe(self) -> str:
        return str(self.planned) if self.is_replay else "an automatic pace"

    def use(self, planned: PlannedPace) -> None:
        self.planned, self.pace = planned, local_steps_of(planned)

    @property
    def is_eager(self) -> bool:
        return bool(self.planned.delay) and not self.is_replay and not self.island.has_copies

    def resumes(self, saved: Schedule, tensors: int) -> bool:
        return self.is_replay and super().resumes(saved, tensors)

    def start(self, parameters: list[torch.Tensor]) -> None:
        if self.is_replay and self.planned.lockstep:
            self._check_lockstep()
        self._left_at = None
        super().start(parameters)
        if self.planned.lockstep:
            self.outer.reset(parameters)
            self.counted = dict.fromkeys(parameters, self.steps)
            lockstep.share_inner_state(self.gradients, parameters, self.optimizer)

    def _agree_on_the_next_round(self) -> None:
        own = ballot([self.chosen is None, *dataclasses.astuple(self.planned)])
        if any(disputed(self.gradients.holders.vote(f"{self.gradients.holders_prefix} (choice)", own).wait())):
            self.take_choice((TRIAL, None))  # a newcomer has yet to choose
            self.rewind()
        super()._agree_on_the_next_round()
        if self.chosen is None and not self.is_replay:
            self.wishes[SURVEY] = self.stream.clock + _TRIAL_STEPS

    def _objection_to_lockstep(self) -> str | None:
        if isinstance(self.optimizer, torch.optim.LBFGS):
            return "L-BFGS needs a backward pass of its own for each step"
        if any(self.gradients.codec_of(parameter).stateful for parameter in self.gradients.names):
            return "a codec's residual cannot serve both gradients and changes of the weights"
        return "the gradients are sparse" if self._has_sparse_gradients else None

    def objection_to(self, codec: Codec) -> str | None:
        if codec.stateful and self.planned.lockstep:
            return "its pace is lockstep for now, and a residual cannot serve both gradients and changes of the weights"
        return super().objection_to(codec)

    def _check_lockstep(self) -> None:
        if objection := self._objection_to_lockstep():
            raise SetupError(f"this optimizer's pace cannot be lockstep, since {objection}")

    def _new_sender(self) -> ParcelSender:
        shares, signals = self._share_count(), self._wish_count()
        if self.planned.lockstep:
            self._check_lockstep()
            self._carried = lockstep.numeric_settings(self.optimizer)
            shares, signals = len(self.parameters) + 1, signals + len(self._carried)
        return ParcelSender(self.gradients, self.fragments, shares, signals, timed=not self.is_replay)

    def _wish_count(self) -> int:
        return 2

    def sign(self, parcel: Parcel) -> None:
        super().sign(parcel)
        parcel.signals[SURVEY] = not self.is_replay and (self.chosen is None or self._drift.wants_survey)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if self.chosen is None:
            self._has_sparse_gradients |= any(p.grad is not None and p.grad.is_sparse for p in self.parameters)
        if not self.planned.lockstep:
            return super().step(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        with torch.enable_grad():
            loss = closure() if closure else None
        self._end_step(has_gradients=True)
        return loss

    def skip(self) -> None:
        self._end_step(has_gradients=False)

    def _end_step(self, has_gradients: bool) -> None:
        if self._left_at is not None and not self.is_replay:
            if self.chosen is None and (device := self.parameters[0].device).type == "cuda":
                torch.cuda.synchronize(device)
            self._computed = time.monotonic() - self._left_at
        self._inner_seconds = 0.0
        if self.planned.lockstep:
            self._step_together(has_gradients)
        else:
            super().skip()
        if self._left_at is not None and not self.is_replay:
            self._drift.on_step(self._computed + self._inner_seconds)
        if self.is_due(SURVEY):
            self._meet()
        self._left_at = time.monotonic()

    def _step_together(self, has_gradients: bool) -> None:
        stream = self.stream
        with self.at_work():
            self._tick()
            parcel = self._sender.empty(0)
            lockstep.pack_gradients(parcel, self.parameters, self.optimizer, self._carried, has_gradients)
            self.sign(parcel)
            stream.clock = max(stream.clock, stream.schedule.leaves_at(stream.pushed))
            while stream.schedule.leaves_at(stream.pushed) < stream.clock:  # it was called for these meanwhile
                stream.offer(self._sender.zeros(0))
            stream.offer(self._sender.seal(parcel))
            self._land(until_round=stream.pushed)
            self.stop_joining()

    def _apply(self, logged: Round[Parcel], keeps_base: bool) -> None:
        parcel = logged.payload
        if not self.is_replay:
            self._drift.on_round((parcel.done_at or time.monotonic()) - parcel.pushed_at, len(self.fragments))
        if not self.planned.lockstep:
            return super()._apply(logged, keeps_base)
        started = time.monotonic()
        lockstep.apply_gradients(parcel, self.parameters, self.optimizer, self._carried, self.plain_step)
        self._inner_seconds = time.monotonic() - started

    def _absorb_finished(self) -> None:
        if not (self.planned.lockstep and self.is_being_welcomed):
            super()._absorb_finished()

    def refresh_anchors(self) -> None:
        if self.planned.lockstep:
            self.outer.anchors = {}
            self.outer.begin(self.parameters, has_progress=False)

    def _after_last_round(self) -> None:
        self.refresh_anchors()
        super()._after_last_round()

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        return {**state, "anchors": {}} if self.planned.lockstep else state

    def _meet(self) -> None:
        stream = self.stream
        with self.at_work():
            self.begin_pause()
            if not self.end_pause():
                return self._drift.on_survey(0.0, was_useful=False)
            started = time.monotonic()
            del self.wishes[SURVEY]
            survey = Survey(self.gradients, brief=True)
            candidate = self._choose(survey)
            if candidate:
                self._switch(candidate)
            self.wishes = {signal: stream.clock for signal in self.wishes if signal != SURVEY}
            self._drift.on_survey(time.monotonic() - started, was_useful=candidate is not None)

    def _choose(self, survey: Survey) -> Candidate | None:
        """None if the present choice is good enough. One rank decides, since CPUs may round differently."""
        gradients, device, goal = self.gradients, self.parameters[0].device, self.goal or Goal()
        given = [gradients.codec_of(parameter).spec for parameter in self.parameters]
        choices = {spec: [spec] * len(given) for spec in codecs_for(goal)} if self.goal else {_GIVEN: given}
        specs = sorted({"none", *(spec for of_tensors in choices.values() for spec in of_tensors)})
        own = [self._drift.step_seconds if self._drift.has_steps else 0.0, bool(self._objection_to_lockstep())]
        step, objects, lacks_facts, clock = survey.reduce(
            "step", [*own, not {*specs} <= {*self._speeds.codecs}, self.stream.clock]
        )
        self.stream.clock = int(clock)
        if gradients.crosses_servers and not step:
            return None  # no rank has timed a step yet
        if not gradients.crosses_servers:
            return None if self.chosen else self._without_a_network(not objects)
        cluster, hardware = survey.network()
        if lacks_facts:
            self._speeds = survey.speeds(specs, device)
        tensors = (
            Gradient(gradients.own_name(p), tuple(p.shape), 0.0, str(wide_dtype(p)).removeprefix("torch."))
            for p in self.parameters
        )
        least = gradients.min_bytes
        hardware = self._speeds.applied_to(hardware, device)
        profile = Profile(tuple(tensors), cluster, hardware, dict(self._speeds.codecs), least)
        planner, names = PacePlanner(profile, float(step), choices), list(choices)
        stateful = any(parse_rules(spec).rules[0].codec.stateful for spec in specs)
        best = planner.best(goal, allows_lockstep=not (objects or stateful))
        present = self.chosen and self.chosen.codec in choices and planner.candidate(self.planned, self.chosen.codec)
        switches = not present or present.cost > _WORTH_SWITCHING * best.cost
        leads = self.engine.rank == min(self.engine.pacing.ranks)
        pace = best.pace
        numbers = [switches, names.index(best.codec), pace.steps, pace.fragments, pace.delay, pace.lockstep]
        decided, codec, steps, fragments, delay, is_lockstep = map(
            int, survey.reduce("pace", [n * leads for n in numbers])
        )
        if not decided:
            return None
        best = planner.candidate(PlannedPace(steps, fragments, delay, bool(is_lockstep)), names[codec])
        if leads:
            in_lockstep = min(
                (planner.candidate(PlannedPace(1, lockstep=True), name) for name in names), key=lambda c: c.cost
            )
            gain = (
                "" if is_lockstep else f", and a loss {in_lockstep.cost / best.cost:.2g} times as soon as in lockstep"
            )
            logger.warning(
                "%s: auto chose %s with %s. A step alone takes %s, and the model %s on the link (%s); "
                "it predicts %s a step%s",
                gradients.holders_prefix, best.pace, "no compression" if best.codec == "none" else best.codec,
                duration(step), duration(planner.link_seconds(best.codec)), cluster, duration(best.step_seconds), gain,
            )  # fmt: skip
        return best

    def _without_a_network(self, allows_lockstep: bool) -> Candidate:
        pace = PlannedPace(1, lockstep=allows_lockstep)
        self.gradients.log(f"auto chose {pace}, since the job is on one machine")
        return Candidate(pace, "none" if self.goal else _GIVEN, 0.0, 1.0)

    def _switch(self, candidate: Candidate) -> None:
        stream, pace = self.stream, candidate.pace
        if self.goal:
            switch(self.gradients, self.gradients.choice._replace(rules=parse_rules(candidate.codec)))
        self.refresh_anchors()
        if pace.lockstep and not self.planned.lockstep:
            self._follow(PlannedPace(1))
            self._offer()
            self._land(until_round=stream.pushed)
            lockstep.share_inner_state(self.gradients, self.parameters, self.optimizer)
            self.share(list(self.outer.anchors.values()))
            self.outer.reset(self.parameters)
        self.chosen = candidate
        self._follow(pace)
        directory = self.engine.config.plan_directory
        if directory and self.engine.rank == min(self.engine.pacing.ranks, default=0):
            try:
                self.plan().save(Path(directory, re.sub(r"\W+", "-", self.gradients.holders_prefix) + ".plan.json"))
            except SetupError as error:
                logger.warning("%s; see PSRT_PLAN_DIR", error)

    def _follow(self, pace: PlannedPace) -> None:
        stream = self.stream
        self.use(pace)
        stream.schedule = Schedule(pace.steps, pace.fragments, self._longest_delay(), stream.pushed, stream.clock)
        self.prepare()

    def _longest_delay(self) -> int:
        """A round lands when it is done, so this only spares the ranks a wait after a slow step or a lost packet."""
        planned = self.planned
        return min(planned.steps, 2 * planned.delay + 3) if self.is_eager else planned.delay

    def rewind(self, clock: int = 0) -> None:
        super().rewind(clock)
        if self.chosen:
            self.stream.schedule = self.stream.schedule._replace(delay=self._longest_delay())

    def plan(self) -> Plan:
        if self.chosen is None and not self.is_replay:
            raise SetupError(f"auto has not chosen a pace yet: it measures the first {_TRIAL_STEPS} steps")
        gradients = self.gradients
        tensors = (PlannedTensor(gradients.own_name(p), p.numel(), gradients.codec_of(p).spec) for p in gradients.names)
        seconds = (self.chosen and self.chosen.step_seconds) or None
        return Plan(tuple(tensors), seconds, pace=self.planned, min_compress_bytes=self.gradients.min_bytes)

    def choice_for_newcomers(self) -> Any:
        return self.planned, self.chosen

    def take_choice(self, choice: Any) -> None:
        planned, self.chosen = choice
        self.use(planned)

    @property
    def in_lockstep(self) -> bool:
        return self.planned.lockstep
