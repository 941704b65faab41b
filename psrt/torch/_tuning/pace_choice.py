"""Lockstep or local steps, and which: the planner's answer for a running job."""

import dataclasses
import itertools
import math
import re
from pathlib import Path

from psrt import _exec
from psrt.compression.rules import parse_rules
from psrt.errors import SetupError
from psrt.log import logger
from psrt.planner.goal import Goal
from psrt.planner.pace import Candidate, PacePlanner, codecs_for
from psrt.planner.plan import Plan, PlannedPace
from psrt.planner.profile import Cluster, Gradient, Hardware, Profile
from psrt.tables import duration
from psrt.torch._lockstep.exchange import Lockstep
from psrt.torch._paces.local_steps import LocalStepsPacer
from psrt.torch._paces.outer_weights import wide_dtype
from psrt.torch._replica.copies import first_alive
from psrt.torch._replica.table import Table
from psrt.torch._tuning.survey import Speeds, Survey

_WORTH_SWITCHING, _WORTH_ADVISING = 1.05, 1.5
_FIRST_LONGEST_PERIOD = 32
_GIVEN = "the given codecs"
_LOCKSTEP = PlannedPace(1, lockstep=True)


def keep_in_plan_directory(table: Table, **documents: Plan | Profile) -> None:
    for kind, document in documents.items() if table.engine.config.plan_directory else ():
        try:
            stem = re.sub(r"\W+", "-", table.holders_prefix)
            document.save(Path(table.engine.config.plan_directory, f"{stem}.{kind}.json"))
        except SetupError as error:
            logger.warning("%s; see PSRT_PLAN_DIR", error)


class PaceChooser:
    def __init__(self, lockstep: Lockstep, pacer: LocalStepsPacer | None) -> None:
        self._lockstep, self._table, self._pacer = lockstep, lockstep.table, pacer
        self._speeds, self._codec = Speeds({}, 0.0, 0.0), ""
        self.has_chosen, self.outgrown_at = False, math.inf  # the step from which a longer period is allowed

    def _choices(self) -> dict[str, list[str]]:
        table = self._table
        given = [table.codec_of(parameter).spec for parameter in table.trained()]
        return (
            {spec: [spec] * len(given) for spec in codecs_for(table.choice.goal)}
            if table.choice.goal
            else {_GIVEN: given}
        )

    def speeds(self, survey: Survey) -> Speeds:
        """Measured once, and again for a newcomer."""
        in_lockstep = self._table.choice.goal.down_to(1).codecs if self._table.choice.goal else ()
        specs = sorted({"none", "fp16", *in_lockstep, *itertools.chain(*self._choices().values())})
        if survey.reduce("speeds", [not self._speeds.codecs.keys() >= set(specs)])[0]:
            self._speeds = survey.speeds(specs, self._table.in_name_order()[0].device, self._lockstep.machine_in_use)
        return self._speeds

    def _planner(self, cluster: Cluster, hardware: Hardware, step: float) -> PacePlanner:
        table, trained = self._table, self._table.trained()
        tensors = (
            Gradient(table.own_name(p), tuple(p.shape), 0.0, str(wide_dtype(p)).removeprefix("torch.")) for p in trained
        )
        least = (
            table.choice.strongest().fitted_to(table.named().items()).min_bytes
            if table.choice.goal
            else table.min_bytes
        )
        hardware = self._speeds.applied_to(hardware, trained[0].device)
        return PacePlanner(
            Profile(tuple(tensors), cluster, hardware, dict(self._speeds.codecs), least), step, self._choices()
        )

    def _in_lockstep(self, planner: PacePlanner) -> Candidate:
        return min(
            (planner.candidate(_LOCKSTEP, name) for name in self._choices()), key=lambda candidate: candidate.cost
        )

    def advise(self, cluster: Cluster, hardware: Hardware, step: float) -> None:
        """On one rank of a job whose script has asked for no pace."""
        if self._pacer is None:
            planner = self._planner(cluster, hardware, step)
            gain = self._in_lockstep(planner).cost / planner.best(self._table.choice.goal or Goal(), True).cost
            if gain >= _WORTH_ADVISING:
                flag = "--pace auto" if _exec.is_active() else 'pace="auto"'
                self._table.announce(
                    f"on this link, local steps should reach a loss {gain:.2g} times as soon: try {flag}"
                )

    def choose(self, survey: Survey, cluster: Cluster, hardware: Hardware, own_step: float) -> bool:
        """Every rank calls it. Whether the pace has changed. One rank decides, since CPUs may round differently."""
        table, pacer, names = self._table, self._pacer, list(self._choices())
        assert pacer is not None
        mark, goal = pacer.history_mark(), table.choice.goal
        step, highest, lowest = survey.reduce("step", [own_step, mark, -mark]).tolist()
        if not step:
            return False  # no rank has timed one yet
        self.speeds(survey)
        planner, in_use = self._planner(cluster, hardware, step), pacer.present_pace
        # A model's script may save and stop at any step, so its unmerged steps must not outnumber the rest.
        longest = max(_FIRST_LONGEST_PERIOD, pacer.job_steps // 2) if table.is_model else math.inf
        allows_lockstep = pacer.in_lockstep or (pacer.may_use_lockstep and highest == -lowest)
        best, unlimited = (planner.best(goal or Goal(), allows_lockstep, limit) for limit in (longest, math.inf))
        self.outgrown_at = 4 * longest if unlimited.pace.steps > longest else math.inf
        present = self._in_lockstep(planner) if in_use.lockstep else planner.candidate(in_use, self._codec or names[-1])
        switches = not self.has_chosen or present.cost > _WORTH_SWITCHING * best.cost
        numbers = [
            switches and not (in_use.lockstep and best.pace.lockstep),
            names.index(best.codec),
            *dataclasses.astuple(best.pace),
        ]
        leads = table.engine.rank == first_alive(table.holders)
        decided, codec, steps, fragments, delay, is_lockstep = map(
            int, survey.reduce("pace", [n * leads for n in numbers])
        )
        self.has_chosen = True
        if not decided:
            return False
        best = planner.candidate(PlannedPace(steps, fragments, delay, bool(is_lockstep)), names[codec])
        self._codec = names[codec]
        choice = (
            table.choice._replace(rules=parse_rules(best.codec)).fitted_to(table.named().items())
            if goal
            else table.choice
        )
        if stock := self._lockstep.source.stock:
            stock.is_chosen = False
        self._lockstep.switch(choice)
        pacer.follow(best.pace)
        if leads:
            gain = f", and training {self._in_lockstep(planner).cost / best.cost:.2g} times as fast as in lockstep"
            table.announce(
                f"auto chose {best.pace} with {'no compression' if best.codec == 'none' else best.codec}. A step alone "
                f"takes {duration(step)}, and the model {duration(planner.link_seconds(best.codec))} on the link "
                f"({cluster}); it predicts {duration(best.step_seconds)} a step{gain * (not is_lockstep)}"
            )
            keep_in_plan_directory(table, plan=table.plan(predicted_seconds=best.step_seconds, pace=best.pace))
        return True
