"""Where the script's own all-reduce, or no codec, may be as fast as a plan, both train, and the clock decides."""

import enum
from collections.abc import Callable

from psrt.tables import duration
from psrt.torch._lockstep.stock import Stock
from psrt.torch._replica.table import Table
from psrt.torch._tuning.step_clock import PERIODS_KEPT, StepClock
from psrt.torch._tuning.survey import Survey

CHANCE = 1.5  # it takes part if its probe promises at most so many times the plan's step
_STEPS = PERIODS_KEPT + 2  # the first may pay residuals, or build buffers
_MARGIN = 0.05  # by which psrt must win, since a few steps' times are noisy
_STEPS_BETWEEN_LOOKS, _SLOWER = 500, 1.5


class _Phase(enum.Enum):
    TIMING_RIVAL = enum.auto()
    TIMING_PLAN = enum.auto()
    RIVAL_HAS_WON = enum.auto()


class Contest:
    """Its job has fixed members, so all ranks count the same steps."""

    def __init__(
        self,
        table: Table,
        stock: Stock | None,
        clock: StepClock,
        use_plan: Callable[[bool], None],
        slack: float,
        promised: float,
    ) -> None:
        """A lossy plan gets its turn only if the step that it has `promised` would win. An exact one promises 0."""
        self._table, self._stock, self._clock, self._use_plan = table, stock, clock, use_plan
        self._rival = stock or "psrt's exact exchange"
        self._margin, self._promised = max(slack, _MARGIN), promised
        self._steps, self._with_rival = 0, 0.0
        self.is_over = self.is_outdated = False
        self._enter(_Phase.TIMING_RIVAL)

    def _enter(self, phase: _Phase) -> None:
        self._phase = phase
        self._choose_stock(phase is not _Phase.TIMING_PLAN)
        self._use_plan(phase is _Phase.TIMING_PLAN)

    def _choose_stock(self, is_chosen: bool) -> None:
        if self._stock:
            self._stock.is_chosen = is_chosen

    def count_step(self) -> bool:
        """Whether to `advance`, as soon as all ranks are there for it."""
        self._steps += 1
        return self._steps >= (_STEPS_BETWEEN_LOOKS if self._phase is _Phase.RIVAL_HAS_WON else _STEPS)

    def advance(self, survey: Survey) -> None:
        seconds, self._steps = float(survey.reduce("step", [self._clock.usual_step()], "mean")[0]), 0
        if self._phase is _Phase.RIVAL_HAS_WON:
            if seconds > _SLOWER * self._with_rival:
                self._choose_stock(False)
                self.is_over = self.is_outdated = True
                self._table.announce(f"a step now takes {duration(seconds)} with {self._rival}, so auto measures again")
        elif self._phase is _Phase.TIMING_RIVAL:
            self._with_rival = seconds
            if self._would_win(self._promised):
                return self._enter(_Phase.TIMING_PLAN)
            self._leave_to_rival(f"the plan, which stays unused, promises {duration(self._promised)}")
        elif self._would_win(seconds):
            self.is_over, times = True, f"{duration(seconds)} with it, and {duration(self._with_rival)}"
            self._table.announce(f"auto keeps its plan: a step takes {times} with {self._rival}")
        else:
            self._leave_to_rival(f"{_STEPS} steps with the plan took {duration(seconds)} each")

    def _would_win(self, seconds: float) -> bool:
        return seconds * (1 + self._margin) < self._with_rival

    def _leave_to_rival(self, of_plan: str) -> None:
        self._enter(_Phase.RIVAL_HAS_WON)
        reason = f"a step takes {duration(self._with_rival)}, and {of_plan}; a plan must be {self._margin:.0%} faster"
        self._table.announce(f"auto leaves the gradients to {self._rival}: {reason}")
