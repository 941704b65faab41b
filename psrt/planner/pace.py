"""Lockstep or local steps, the period, the fragments and the codec: whichever should reach a loss soonest."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from psrt.planner.costs import RESOURCES, CostModel, Option
from psrt.planner.goal import SAFE_CODECS, STEPS_PER_ERROR, Goal
from psrt.planner.plan import PlannedPace
from psrt.planner.profile import Profile
from psrt.sync.schedule import cut

_LONGEST_PERIOD, _MOST_FRAGMENTS = 4096, 16
# Rounds are bursts. Beyond this share of the time they run into each other, and a full queue drops packets.
_BUSIEST_LINK = 0.55
_HIDDEN_BY_BACKWARD = 0.5  # of a step. On a CPU, the exchange takes its cores from backward
_WORTH_LEAVING_LOCKSTEP = 1.1  # the steps that a loss takes are only estimated
_COPIES = 6  # passes over a fragment's memory in a round, outside the codec

# The steps that a loss takes, over those of dense lockstep. They are rough fits to short runs of the demo.
_PER_ROOT_OF_PERIOD, _PER_STEP_OF_DELAY = 0.09, 0.035
_PER_ERROR = 0.03


class Exchange(NamedTuple):
    """Of the whole model, in seconds."""

    link: float
    longest: float  # in any one queue
    stall: float  # taken from training, even while that goes on
    error: float


class Candidate(NamedTuple):
    pace: PlannedPace
    codec: str
    step_seconds: float
    step_ratio: float  # steps to a loss, over those of dense lockstep

    @property
    def cost(self) -> float:
        return self.step_seconds * self.step_ratio


def codecs_for(goal: Goal) -> tuple[str, ...]:
    """On top of local steps, one bit costs next to nothing."""
    return ("none", *goal.codecs, *["rotate:bits=1"] * (goal.codecs == SAFE_CODECS))


class PacePlanner:
    def __init__(self, profile: Profile, step_seconds: float, choices: Mapping[str, Sequence[str]]) -> None:
        """`step_seconds` is that of a worker alone. Each of the `choices` has a codec for each tensor."""
        self._profile, self._step, self._model = profile, step_seconds, CostModel(profile)
        self._sizes = [math.prod(tensor.shape) for tensor in profile.tensors]
        self._exchanges = {name: self._exchange(specs) for name, specs in choices.items()}
        self._largest = {
            count: max(sum(self._sizes[i] for i in part) for part in cut(self._sizes, count)) / max(1, sum(self._sizes))
            for count in range(1, min(_MOST_FRAGMENTS, len(self._sizes)) + 1)
        }

    def _exchange(self, specs: Sequence[str]) -> Exchange:
        profile, queued, stall, error = self._profile, np.zeros(len(RESOURCES)), 0.0, 0.0
        for spec in set(specs):
            costs = self._model.of(Option(spec, on_gpu=profile.codecs[spec].gpu is not None))
            chosen = np.array(specs) == spec
            queued += costs.queued[chosen].sum(0)
            stall, error = stall + costs.stall[chosen].sum(), error + costs.error[chosen].sum()
        if profile.hardware.device == "cpu":
            share = profile.hardware.training_cores / profile.hardware.cores
            stall += _COPIES * 4 * sum(self._sizes) / profile.codecs["none"].cpu.decode * max(1.0, share)
        return Exchange(float(queued[RESOURCES.index("link")]), float(queued.max()), float(stall), float(error))

    def link_seconds(self, codec: str) -> float:
        return self._exchanges[codec].link

    def candidate(self, pace: PlannedPace, codec: str) -> Candidate:
        exchange, latency = self._exchanges[codec], self._profile.cluster.latency
        if pace.lockstep:
            hidden = _HIDDEN_BY_BACKWARD * self._step * (self._profile.hardware.device != "cpu")
            seconds = self._step + max(exchange.longest - hidden, exchange.stall) + latency
            return Candidate(pace, codec, seconds, 1 + STEPS_PER_ERROR * exchange.error)
        step = self._step + exchange.stall / pace.steps
        late = max(0.0, self._round_seconds(exchange, pace.fragments) - pace.delay * step)
        # Rounds that overlap wait together.
        waits = late * min(pace.fragments, pace.steps / max(1, pace.delay)) / pace.steps
        seconds = max(step + waits, exchange.longest / _BUSIEST_LINK / pace.steps)
        slower = _PER_ROOT_OF_PERIOD * math.sqrt(pace.steps) + _PER_STEP_OF_DELAY * pace.delay
        return Candidate(pace, codec, seconds, 1 + slower + _PER_ERROR * exchange.error)

    def _round_seconds(self, exchange: Exchange, fragments: int) -> float:
        return exchange.longest * self._largest[min(fragments, len(self._largest))] + self._profile.cluster.latency

    def _paces(self, exchange: Exchange, longest: float) -> Iterator[PlannedPace]:
        steps = 1
        while steps <= min(longest, _LONGEST_PERIOD):
            yield PlannedPace(steps)
            # More fragments than even out the link's load would only add rounds.
            most = min(steps, len(self._largest))
            fragments = next(n for n in range(1, most + 1) if self._largest[n] <= 1.2 * self._largest[most])
            needed = math.ceil(self._round_seconds(exchange, fragments) / self._step)
            for delay in {min(steps, max(1, needed - 1)), min(steps, needed)}:
                yield PlannedPace(steps, fragments, delay)
            steps += max(1, steps // 8)

    def best(self, goal: Goal, allows_lockstep: bool, longest: float = math.inf) -> Candidate:
        """Within the goal's slack, the one that is closest to dense lockstep."""
        mildest = min(exchange.error for exchange in self._exchanges.values())
        candidates = [
            self.candidate(pace, codec)
            for codec, exchange in self._exchanges.items()
            if exchange.error <= max(goal.error, mildest)
            for pace in (*[PlannedPace(1, lockstep=True)] * allows_lockstep, *self._paces(exchange, longest))
        ]
        least, lockstep = min(candidate.cost for candidate in candidates), [c for c in candidates if c.pace.lockstep]
        candidates = lockstep if any(c.cost <= _WORTH_LEAVING_LOCKSTEP * least for c in lockstep) else candidates
        limit = (1 + goal.slack) * min(candidate.cost for candidate in candidates)
        return min((c for c in candidates if c.cost <= limit), key=lambda c: (round(c.step_ratio, 2), c.cost))
