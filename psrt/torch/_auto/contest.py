"""Where the script's own all-reduce may be as fast as psrt's plan, both train for some steps, and the clock decides."""

import enum
from collections.abc import Callable

from psrt.log import logger
from psrt.tables import duration
from psrt.torch._auto.step_clock import PERIODS_KEPT, StepClock
from psrt.torch._auto.survey import Survey
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._gradients.stock import Stock

CHANCE = 1.5  # it takes part if its probe promises at most so many times the plan's step
_STEPS = PERIODS_KEPT + 2  # the first may pay residuals, or build buffers
_MARGIN = 0.05  # by which psrt must win, since a few steps' times are noisy
_STEPS_BETWEEN_LOOKS, _SLOWER = 500, 1.5


class _Phase(enum.Enum):
    TIMING_PLAN = enum.auto()
    TIMING_STOCK = enum.auto()
    STOCK_HAS_WON = enum.auto()


class Contest:
    """Its job has fixed members, so all ranks count the same steps."""

    def __init__(
        self, gradients: Gradients, stock: Stock, clock: StepClock, use_plan: Callable[[bool], None], slack: float
    ) -> None:
        self._gradients, self._stock, self._clock, self._use_plan = gradients, stock, clock, use_plan
        self._margin = max(slack, _MARGIN)
        self._phase, self._steps = _Phase.TIMING_PLAN, 0
        self._with_plan = self._with_stock = 0.0
        self.is_over = self.is_outdated = False

    def count_step(self) -> bool:
        """Whether to `advance`, as soon as all ranks are there for it."""
        self._steps += 1
        return self._steps >= (_STEPS_BETWEEN_LOOKS if self._phase is _Phase.STOCK_HAS_WON else _STEPS)

    def advance(self, survey: Survey) -> None:
        seconds, self._steps = float(survey.reduce("step", [self._clock.usual_step()], "mean")[0]), 0
        if self._phase is _Phase.TIMING_PLAN:
            self._phase, self._with_plan, self._stock.is_chosen = _Phase.TIMING_STOCK, seconds, True
            self._use_plan(False)
        elif self._phase is _Phase.TIMING_STOCK:
            self._phase, self._with_stock = _Phase.STOCK_HAS_WON, seconds
            self._decide()
        elif seconds > _SLOWER * self._with_stock:
            self._stock.is_chosen, self.is_over, self.is_outdated = False, True, True
            self._say(f"a step now takes {duration(seconds)} with {self._stock}, so auto measures again")

    def _decide(self) -> None:
        with_stock, with_plan = duration(self._with_stock), duration(self._with_plan)
        if self._with_plan * (1 + self._margin) < self._with_stock:
            self._stock.is_chosen, self.is_over = False, True
            self._use_plan(True)
            self._say(f"auto keeps its plan: a step takes {with_plan}, against {with_stock} with {self._stock}")
        else:
            self._say(f"auto leaves the gradients to {self._stock}: a step takes {with_stock}, against {with_plan}")

    def _say(self, line: str) -> None:
        if self._gradients.holders.position == 0:
            logger.warning("%s: %s", self._gradients.holders_prefix, line)
