"""The loop of "auto": it measures the job, plans codecs and a pace, and switches every rank at the same step."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from psrt.compression.small_tensors import min_bytes_by_cost
from psrt.compression.spec import parse_spec
from psrt.log import logger
from psrt.planner.goal import SAFE_CODECS, Goal
from psrt.planner.plan import Plan
from psrt.planner.planner import Planner, on_cpu, with_speeds, without_stalls
from psrt.planner.profile import Cluster, Hardware, Profile
from psrt.sync.tuner import Tuner
from psrt.tables import duration
from psrt.torch import _compat
from psrt.torch._c10d.handle import Handle
from psrt.torch._lockstep.exchange import Lockstep
from psrt.torch._paces.local_steps import LocalStepsPacer
from psrt.torch._replica.choice import LOSSY, rules_by_name
from psrt.torch._runtime import optimizers
from psrt.torch._tuning.contest import CHANCE, Contest
from psrt.torch._tuning.pace_choice import PaceChooser, keep_in_plan_directory
from psrt.torch._tuning.sparse_tables import SPARSE, as_sent, sparse_bytes
from psrt.torch._tuning.step_clock import STEPS_KEPT, StepClock
from psrt.torch._tuning.survey import Survey

_WARM_UP_STEPS = 2  # DDP rebuilds its buckets after the first
_BANDWIDTH_DRIFT = 1.25  # a change that is worth a new plan
_AFFORDABLE_SECONDS = 2.0  # for the exchange of a dense step, while it times backward
_AGREEMENT_DRIFT = 0.2


def _is_lossy(plan: Plan) -> bool:
    return not {"none", "sparse"} >= {parse_spec(spec).name for spec in plan.codecs.values()}


class Auto:
    """Any rank may ask for a survey, on a ballot in lockstep or in a round. So none relies on its own step count."""

    def __init__(self, lockstep: Lockstep, pacer: LocalStepsPacer | None) -> None:
        """It chooses the pace of the `pacer`, and the codecs if the table's choice has a goal."""
        self._lockstep, self._table, self._pacer = lockstep, lockstep.table, pacer
        self._goal = self._table.choice.goal or Goal()
        self._specs = ["none", SPARSE, *(codecs := self._goal.down_to(1).codecs), *map(on_cpu, codecs)]
        self._tuner = Tuner()
        self._clock = StepClock(self._table.engine.meter)
        self._paces = PaceChooser(lockstep, pacer)
        self._ballot: Handle[list[int]] | None = None
        self._steps, self._step_ended = 0, 0.0
        self._contest: Contest | None = None
        self._ready_alone: dict[str, float] = {}
        self._roster = self._table.engine.observer.roster
        self.profile: Profile | None = None
        self.plan: Plan | None = None  # of the codecs in lockstep
        # Only then do all ranks begin and end a step at the same points, and count steps alike.
        self._is_regular = self._may_glance = self._table.is_model and not (
            pacer or self._table.engine.config.min_workers
        )
        self._stepped = optimizers.Stepped()

    def before_exchange(self) -> None:
        """The first steps are dense only if the link can afford them. A checkpoint may have brought a plan."""
        may_glance, self._may_glance, choice = self._may_glance, False, self._table.choice
        if not may_glance or choice.rules.text != "none" or (strongest := choice.strongest()).rules.text == "none":
            return
        if (seconds := Survey(self._table).dense_seconds()) > _AFFORDABLE_SECONDS:
            self._lockstep.switch(strongest.fitted_to(self._table.named().items()))
            reason = f"an uncompressed step would take about {duration(seconds)}"
            self._table.announce(f"auto uses {strongest.rules.text} until it has a plan, since {reason}. {LOSSY}")

    @property
    def times_backward_alone(self) -> bool:
        """Beside the exchange, the script's own collectives wait for the link, and a CPU's backward for the cores."""
        return self.profile is None and self._steps >= _WARM_UP_STEPS

    def await_backward(self) -> None:
        self._clock.await_device()

    def on_gradients(self, parameters: Sequence[torch.Tensor]) -> None:
        self._clock.on_gradients(parameters)
        if self._ballot is None and self._contest is None:
            self._ballot = self._vote(self._wants_survey())

    def _vote(self, wish: bool) -> Handle[list[int]]:
        # Under DDP's join(), a rank without batches runs the hook outside backward, and its clock means nothing.
        is_ddp = self._table.is_model and not self._table.shard
        present = not is_ddp or _compat.backward_pass_number() != -1
        return self._table.holders.vote(f"{self._table.holders_prefix}/(auto)", [present, wish], "sum")

    def _wants_survey(self) -> bool:
        if self.profile is None or self._table.engine.observer.roster is not self._roster:
            return self._clock.steps >= STEPS_KEPT - 1  # and the step that is under way
        is_asked = self._clock.steps >= STEPS_KEPT and self._table.holders.position == 0
        return is_asked and self._tuner.wants_survey(time.monotonic(), self._sent_bytes())

    def _sent_bytes(self) -> int:
        return self._table.engine.meter.read().bytes_sent

    def after_exchange(self) -> None:
        ballot, self._ballot, group = self._ballot, None, self._table.holders
        self._clock.on_step()
        self._steps += 1
        if self._steps == _WARM_UP_STEPS:
            self._clock.restart()
        if self._contest:
            return self._continue(self._contest)
        if self._clock.steps:
            self._tuner.on_step(self._clock.last_step, time.monotonic())
        present, wishes = ballot.wait() if ballot else (0, 0)
        # A rank that has called join() would miss the switch. Ranks learn of a death at different moments.
        if wishes and (present == len(group.members) or group.engine.config.min_workers):
            self._survey(in_lockstep=True)

    def before_rounds(self) -> None:
        """After a local step."""
        assert self._pacer is not None
        self._contest, self.plan, self.profile, self._steps = None, None, None, 0
        if not self._paces.has_chosen and (device := self._pacer.parameters[0].device).type == "cuda":
            torch.cuda.synchronize(device)
        now = time.monotonic()
        while self._pacer.round_seconds:
            self._tuner.on_round(self._pacer.round_seconds.popleft())
        if self._step_ended:
            self._tuner.on_step(now - self._step_ended, now, len(self._pacer.fragments))
        is_news = not self._paces.has_chosen or self._table.engine.observer.roster is not self._roster
        is_outgrown = self._pacer.job_steps >= self._paces.outgrown_at
        self._pacer.wants_survey = is_news or is_outgrown or self._tuner.wants_survey(now, self._sent_bytes())

    def after_rounds(self) -> None:
        assert self._pacer is not None
        if self._pacer.is_survey_due:
            with self._pacer.driver.held():
                if self._pacer.meet_for_survey():
                    self._survey(in_lockstep=False)
                else:
                    self._tuner.on_survey(0.0, time.monotonic(), was_useful=False)
        self._step_ended = 0.0 if self._pacer.in_lockstep else time.monotonic()

    def _survey(self, in_lockstep: bool) -> None:
        survey, started = Survey(self._table, brief=not in_lockstep), time.monotonic()
        self._roster, expected = self._table.engine.observer.roster, 0.0
        sent_before, (cluster, hardware) = self._sent_bytes(), survey.network()
        self._tuner.on_probes(sent_before if in_lockstep else self._sent_bytes(), self._sent_bytes())
        seconds, earlier = time.monotonic() - started, self.profile
        if in_lockstep:
            has_switched = self._plan_lockstep(survey, cluster, hardware)
            expected = (self.plan and self.profile is not earlier and self.plan.predicted_seconds) or 0.0
        else:
            has_switched = self._paces.choose(survey, cluster, hardware, self._tuner.step_seconds)
        self._tuner.on_survey(seconds, time.monotonic(), has_switched, 0.0 if self._contest else expected)
        self._clock.restart()

    def _continue(self, contest: Contest) -> None:
        if contest.count_step() and self._vote(True).wait()[0] == len(self._table.holders.members):
            contest.advance(Survey(self._table))
            self._clock.restart()
        if contest.is_over:
            self._contest = None
        if contest.is_outdated:
            self.plan = self.profile = None

    def _reason_to_plan(self, cluster: Cluster, agreements: Mapping[str, float], bits: int) -> str:
        if self.profile is None:
            return f"after {self._steps} steps"
        known = self.profile.cluster
        if dataclasses.replace(cluster, bandwidth=known.bandwidth, latency=known.latency) != known:
            return "the members have changed"
        slower, faster = sorted((cluster.bandwidth, known.bandwidth))
        if faster > _BANDWIDTH_DRIFT * slower:
            return "the bandwidth has changed"
        if bits != self.profile.least_bits:
            return "the optimizers have changed"
        drifts = [agreements.get(each.name, each.agreement) - each.agreement for each in self.profile.tensors]
        drift = np.average(drifts, weights=[1 + math.prod(tensor.shape) for tensor in self.profile.tensors])
        return "the gradients have changed" if abs(drift) > _AGREEMENT_DRIFT else ""

    def _plan_lockstep(self, survey: Survey, cluster: Cluster, hardware: Hardware) -> bool:
        """Whether anything was decided anew."""
        table, agreements = self._table, self._lockstep.noise.agreements()
        own_bits = self._stepped.least_bits(table.names, table.engine.config.corrects_noise)
        bits = int(survey.reduce("bits", [own_bits])[0]) or 2
        reason = self._reason_to_plan(cluster, agreements, bits)
        is_due = bool(survey.reduce("decision", [bool(reason)])[0])
        if not (is_due or self._pacer) or not (profile := self._profile(survey, cluster, hardware, agreements, bits)):
            return False
        step_alone = max(tensor.ready for tensor in profile.tensors)
        if self._pacer and self._paces.choose(survey, cluster, hardware, step_alone):
            return True
        self.profile = profile if is_due else self.profile
        if not (is_due and table.choice.goal):
            return False
        # One rank plans, since CPUs may round differently.
        goal, leads = self._goal, table.holders.position == 0
        strongest = goal.down_to(max(2, profile.least_bits)).codecs[-1]
        sparse = sparse_bytes(table, survey, strongest) if goal.codecs == SAFE_CODECS else {}
        planner, names = Planner(as_sent(profile, sparse), goal), list(map(table.own_name, table.in_name_order()))
        chosen, dense = planner.plan().codecs if leads else {}, Planner(profile, goal).uniform_seconds("none")
        if dense > (1 + goal.slack) * planner.seconds_of(chosen):
            chosen |= dict.fromkeys(sparse if leads else (), SPARSE)
        numbers = survey.reduce("plan", [leads, *(self._specs.index(chosen.get(name, "none")) for name in names)])
        if not numbers[0]:  # that rank has died
            self.profile = None
            return False
        codecs = {name: self._specs[int(number)] for name, number in zip(names, numbers[1:], strict=True)}
        self._use(codecs)
        self.plan = table.plan(
            predicted_seconds=planner.seconds_of(codecs),
            dense_seconds=dense,
            pace=self._pacer and self._pacer.planned,
            min_compress_bytes=planner.profile.min_compress_bytes,
        )
        if leads:
            self._publish(with_speeds(profile, *planner.goal.codecs), self.plan, reason or "the members have changed")
            self._paces.advise(cluster, hardware, step_alone)
        self._challenge(survey, cluster, self.plan)
        return True

    def _use(self, codecs: Mapping[str, str]) -> None:
        self._lockstep.switch(self._table.choice._replace(rules=rules_by_name(codecs), min_bytes=0))

    def _challenge(self, survey: Survey, cluster: Cluster, plan: Plan) -> None:
        stock = self._lockstep.source.stock
        if not (stock or (self._is_regular and _is_lossy(plan))):
            return
        predicted, dense = survey.reduce("predicted", [plan.predicted_seconds, plan.dense_seconds]).tolist()
        if (
            least := survey.stock_seconds(stock, cluster, survey.gradient_bytes()) if stock else dense
        ) > CHANCE * predicted:
            if stock:
                self._table.announce(f"auto keeps its plan: {stock} would take about {duration(least)} a step")
            return

        def use_plan(is_on: bool) -> None:
            self._use(plan.codecs if is_on else {})

        promised = predicted if _is_lossy(plan) else 0.0
        self._contest = Contest(self._table, stock, self._clock, use_plan, self._goal.slack, promised)

    def _profile(
        self, survey: Survey, cluster: Cluster, hardware: Hardware, agreements: Mapping[str, float], bits: int
    ) -> Profile | None:
        table, (tensors, progress) = self._table, survey.gradients(self._clock)
        if not tensors:
            return None
        speeds = self._paces.speeds(survey)
        hardware = speeds.applied_to(hardware, self._clock.device)
        strongest = [(tensor.dtype, tensor.shape, parse_spec(self._goal.codecs[-1])) for tensor in tensors]
        least = min_bytes_by_cost(strongest, table.group.engine.config)
        tensors = [dataclasses.replace(each, agreement=agreements.get(each.name, 0.0)) for each in tensors]
        measured = Profile(tuple(tensors), cluster, hardware, dict(speeds.codecs), least, bits)
        in_use = {table.own_name(parameter): table.codec_of(parameter).spec for parameter in table.names}
        if self.profile is None:
            self._ready_alone = {tensor.name: tensor.ready for tensor in tensors}
        # Later steps are timed beside the exchange, so whatever they have gained may be waiting.
        alone = self._ready_alone
        later = without_stalls(measured, self._goal, in_use, progress).tensors
        capped = (dataclasses.replace(each, ready=min(each.ready, alone.get(each.name, math.inf))) for each in later)
        return dataclasses.replace(measured, tensors=tuple(capped))

    def _publish(self, profile: Profile, plan: Plan, reason: str) -> None:
        prefix, step, dense = self._table.holders_prefix, plan.predicted_seconds, plan.dense_seconds
        assert step is not None and dense is not None
        gain = f", against {duration(dense)} dense ({dense / step:.2f}x)" if step < dense else ""
        logger.warning(
            "%s: auto chose %s (%s: %s); it predicts %s a step%s%s",
            prefix, plan, reason, profile.cluster, duration(step), gain, f". {LOSSY}" * _is_lossy(plan),
        )  # fmt: skip
        keep_in_plan_directory(self._table, profile=profile, plan=plan)
