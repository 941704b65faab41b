"""`auto` for a model that is sharded over all ranks: FSDP's own collectives, exact bytes, or one codec for all."""

import itertools
import statistics
import time

from psrt.compression.noise import noise_table
from psrt.compression.rules import parse_rules
from psrt.compression.small_tensors import bytes_sent
from psrt.compression.spec import parse_spec
from psrt.planner.costs import PAYLOAD_SHARE
from psrt.planner.goal import STEPS_PER_ERROR, Goal
from psrt.sync.ladder import Ladder, Rung
from psrt.tables import duration
from psrt.torch._lockstep.stock import Stock
from psrt.torch._replica.choice import LOSSY, Choice, trained_tensors
from psrt.torch._replica.table import Table
from psrt.torch._runtime.optimizers import Stepped
from psrt.torch._sharding.relays import EXACT_CODECS, codec_of_differences
from psrt.torch._tuning.survey import Survey

STOCK = "FSDP's own collectives"
_AFFORDABLE_SECONDS = 2.0  # on the link, for each of the first steps
_WARM_UP, _TIMED, _BETWEEN_LOOKS = 2, 5, 500  # backward passes
_SLOWER = 1.5


class ShardedAuto:
    """Making it and `tick` are collectives."""

    def __init__(self, table: Table, goal: Goal, stock: Stock) -> None:
        self._table, self.goal, self._stock, self._stepped = table, goal, stock, Stepped()
        self._moments: list[float] = []
        self._measure()
        rungs = self._rungs(bits=4)
        self._use(next((way for way, rung in rungs.items() if rung.link_seconds <= _AFFORDABLE_SECONDS), [*rungs][-1]))
        if self.way != STOCK:
            reason = f"{STOCK} would take about {duration(self._stock_seconds)} a step"
            table.announce(f"auto uses {self.way} while it measures, since {reason}{self._warning}")

    def _measure(self) -> None:
        survey, parameters = Survey(self._table, brief=True), self._table.names
        cluster, self._ladder, self._is_settled = survey.network()[0], Ladder(self.goal.slack), False
        self._seconds_per_byte = 8 * (1 - 1 / cluster.machines) / (cluster.bandwidth * PAYLOAD_SHARE)
        # An all-reduce is a gather and a scatter. FSDP gathers twice, and scatters what it trains.
        nbytes = sum(p.numel() * p.element_size() * (2 + p.requires_grad) // 2 for p in parameters)
        self._stock_seconds = survey.stock_seconds(self._stock, cluster, nbytes)

    def _choice(self, spec: str) -> Choice:
        return Choice(parse_rules(spec), goal=self.goal).fitted_to(self._table.named().items())

    def _rungs(self, bits: int) -> dict[str, Rung]:
        rungs = {STOCK: Rung(self._stock_seconds, 1)}
        for spec in ("none", *self.goal.down_to(bits).codecs):
            named, least = self._table.named().items(), self._choice(spec).min_bytes
            both = spec, codec_of_differences(parse_spec(spec))
            nbytes = sum(bytes_sent(trained_tensors(named, parse_rules(each)), least) for each in both)
            if (error := float(noise_table([spec], [(1024, 1024)])[0, 0])) <= self.goal.error:
                rungs[spec] = Rung(nbytes * self._seconds_per_byte, 1 + STEPS_PER_ERROR * error)
        return rungs

    @property
    def _warning(self) -> str:
        return f". {LOSSY}" * (self.way not in (STOCK, *EXACT_CODECS))

    def _use(self, way: str) -> None:
        self.way, self._moments = way, []
        self.apply()

    def apply(self) -> None:
        self._table.use(self._choice("none" if self.way == STOCK else self.way))

    def tick(self) -> None:
        """Before the forward pass that follows a backward pass."""
        self._moments.append(time.monotonic())
        if len(self._moments) <= (_BETWEEN_LOOKS if self._is_settled else _WARM_UP + _TIMED):
            return
        table, moments = self._table, self._moments[_WARM_UP:]
        own = statistics.median(end - start for start, end in itertools.pairwise(moments))
        own_bits = self._stepped.least_bits(table.names, table.engine.config.corrects_noise) or 4
        seconds, bits = Survey(table).reduce("step", [own, own_bits]).tolist()
        if self._is_settled and seconds <= _SLOWER * self._ladder.timed[self.way]:
            return self._use(self.way)
        if self._is_settled:
            self._measure()
        rungs = self._rungs(max(2, int(bits)))
        self._use(self._ladder.after_timing(rungs, self.way, seconds) if self.way in rungs else [*rungs][-1])
        if self.way in self._ladder.timed:
            self._is_settled = True
            times = ", ".join(f"{duration(each)} with {way}" for way, each in self._ladder.timed.items())
            table.announce(
                f"auto chose {self.way}: a step takes {times}, and no other way promises more{self._warning}"
            )
