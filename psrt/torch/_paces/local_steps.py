"""Steps alone, and outer steps on the workers' mean change, a fragment of the model at a time."""

import collections
import contextlib
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Callable, Sequence

import torch

from psrt.errors import SetupError
from psrt.planner.plan import PlannedPace
from psrt.protocol.pace_messages import FINISHED, SURVEYING
from psrt.sync.policy import LocalSteps
from psrt.sync.rounds import Quorum
from psrt.sync.schedule import Schedule, cut
from psrt.torch._paces.inner_state import learning_rates, share_inner_state
from psrt.torch._paces.islands import Island
from psrt.torch._paces.masters import Masters
from psrt.torch._paces.outer_weights import ByParameter, OuterWeights
from psrt.torch._paces.pacer import Pacer
from psrt.torch._paces.parcels import WORK, Parcel, ParcelSender
from psrt.torch._paces.shown_weights import ShownWeights
from psrt.torch._replica.digests import ballot, disputed
from psrt.torch._replica.table import Table
from psrt.worker.round_driver import RoundDriver

_SURVEY = 1  # a place in the signals
_MARK, _MARKERS = 1, 2  # in the shares
_TRIAL_STEPS = 4  # taken alone, to time them
TRIAL = PlannedPace(4 * _TRIAL_STEPS)  # holds only if the ranks fail to meet after those


class LocalStepsPacer(Pacer[LocalSteps]):
    """A round's result first updates the synchronised weights (`anchors`). It `lands` when this worker's follow."""

    averages_changes = True

    def __init__(self, pace: LocalSteps | PlannedPace, table: Table, is_tuned: bool = False) -> None:
        super().__init__(pace if isinstance(pace, LocalSteps) else LocalSteps(pace.steps), table)
        self.planned, self.is_tuned = None if isinstance(pace, LocalSteps) else pace, is_tuned
        self.has_free_rounds, quorum = bool(self.pace.quorum), Quorum(self.pace.quorum or 0, self.pace.grace)
        self.driver: RoundDriver[Parcel] = RoundDriver(self.engine, table.holders_prefix, table.prefix, quorum, self)
        kind = ShownWeights if table.is_model else OuterWeights
        self.outer = kind(self.pace.lr, self.pace.momentum, Masters(self.optimizers))
        self.island, self.fragments = Island(table, ()), list[list[torch.Tensor]]()
        self.unlanded: collections.deque[int] = collections.deque()  # rounds that are in the anchors
        self.outer_steps: Counter[int] = Counter()  # by fragment
        self.steps = self._skips = 0  # of its own; a hash of the others' places
        self.counted: dict[torch.Tensor, int] = {}  # how many of its steps each parameter has sent
        self.progress: ByParameter = {}  # from a checkpoint, for the start
        self.earlier_steps = self.missed_steps = 0  # the job's: before this run's clock; by which that has jumped
        self.is_apart = False  # it has had to leave the lockstep that was planned
        self.allows_lockstep, self.wants_survey, self.may_regroup, self.is_regroup_due = True, False, False, False
        self.round_seconds: collections.deque[float] = collections.deque(maxlen=256)
        self.pushed_at_welcome = self._behind_until = self._lookahead = 0  # in rounds
        self._survey_at, self._has_sought_island = math.inf, False
        self._landed: set[int] = set()  # fragments, in this step
        self._stream: torch.cuda.Stream | None = None
        self.rewind()

    @property
    def job_steps(self) -> int:
        return self.earlier_steps + self.driver.rounds.clock

    @property
    def in_lockstep(self) -> bool:  # type: ignore[override]
        return bool(self.planned and self.planned.lockstep and not self.is_apart)

    @property
    def present_pace(self) -> PlannedPace:
        return PlannedPace(1) if self.is_apart or not self.planned else self.planned

    @property
    def may_use_lockstep(self) -> bool:
        """A residual cannot serve both gradients and changes of the weights."""
        return self.allows_lockstep and not self.table.has_residuals

    def history_mark(self) -> int:
        """Ranks that have skipped different steps have different loss scales or schedules, which lockstep forbids."""
        return zlib.crc32(repr((self._skips, learning_rates(self.alive_optimizers()))).encode())

    @property
    def _is_eager(self) -> bool:
        """Whether a round lands as soon as it is done, so that ranks differ in when."""
        must_stay_alike = self.table.is_model or self.island.has_copies
        return self.has_free_rounds or (self.is_tuned and bool(self.present_pace.delay) and not must_stay_alike)

    @property
    def _has_leader(self) -> bool:
        """Copies must stay alike, so one of them speaks for all, and the rest take its weights."""
        return self.island.has_copies and self._is_eager

    @property
    def _follows(self) -> bool:
        return self._has_leader and self.driver.rounds.island != self.engine.rank

    def describe(self) -> str:
        return "an automatic pace" if self.is_tuned else str(self.planned or self.pace)

    def work_in(self, parameters: Sequence[torch.Tensor]) -> int:
        return max((self.steps - self.counted.get(parameter, 0) for parameter in parameters), default=0)

    def schedule_from(self, first_round: int = 0, first_clock: int = 0) -> Schedule:
        pace = self.present_pace if self.planned else self.pace
        # An eager round's delay only spares the ranks a wait after a slow step or a lost packet.
        delay = min(pace.steps, 2 * pace.delay + 3) if self.is_tuned and self._is_eager else pace.delay
        return Schedule(pace.steps, pace.fragments, delay, first_round, first_clock)

    def rewind(self, clock: int = 0) -> None:
        rounds = self.driver.rounds
        rounds.schedule, rounds.pushed, self._behind_until = self.schedule_from(), 0, 0
        clock = min(clock, rounds.schedule.steps - 1)
        self.earlier_steps, rounds.clock = self.earlier_steps + rounds.clock - clock, clock
        self.unlanded.clear()

    def start(self, parameters: list[torch.Tensor]) -> None:
        outer, rounds, table = self.outer, self.driver.rounds, self.table
        super().start(parameters)
        self.counted = {parameter: self.counted.get(parameter, self.steps) for parameter in parameters}
        has_progress = bool(self.work_in(parameters) or outer.bases or self.progress)  # from a checkpoint
        outer.begin(parameters, has_progress)
        # Ranks may have loaded checkpoints of different moments, or only some may have.
        position = ballot([rounds.pushed, *rounds.schedule])
        if any(disputed(table.holders.vote(f"{table.holders_prefix} (next round)", position).wait())):
            outer.adopt(parameters)
            self.rewind(self.work_in(parameters))
        self.share(outer.anchors.values())
        if outer.momentum:
            self.share([outer.momenta[parameter] for parameter in parameters], "momentum")
        outer.show_anchors()
        if self.progress or not has_progress:
            outer.reset(parameters)
        for parameter in self.progress.keys() & set(parameters):
            outer.own(parameter).add_(self.progress[parameter])
        self.progress, self._has_sought_island = {}, False
        self._survey_at = rounds.clock + _TRIAL_STEPS if self.is_tuned and self.planned == TRIAL else math.inf
        self.enter(parameters)
        if self.engine.config.min_workers:  # the scheduler tells of a newcomer only in runs that it knows
            with self.driver.updating():
                rounds.set_joining(False)
        if self.in_lockstep:
            self._enter_lockstep()

    def enter(self, parameters: list[torch.Tensor]) -> None:
        """From here on the engine answers calls."""
        with self.driver.held():
            self.parameters, self.driver.rounds.run, self.driver.is_running = parameters, self.runs, True
            self.prepare()

    def prepare(self) -> None:
        if self.in_lockstep and self.table.has_residuals:  # they cannot serve both gradients and changes of weights
            self.leave_lockstep()
        if self.driver.is_running:
            with self.driver.held():
                rounds = self.driver.rounds
                tensors = cut([parameter.numel() for parameter in self.parameters], rounds.schedule.fragments)
                self.fragments = [[self.parameters[index] for index in indices] for indices in tensors]
                rounds.schedule = rounds.schedule._replace(fragments=len(tensors))
                rounds.island = self.island.first_rank(self.engine.rank)
                self._sender = ParcelSender(self.table, self.fragments, shares=2, signals=1, is_wide=True)

    def after_step(self, was_taken: bool) -> None:
        """The clock goes on after a skipped step too, so that no rank waits for one that will never come."""
        rounds, device = self.driver.rounds, self.parameters[0].device
        if self.in_lockstep:
            self.earlier_steps, self.rounds = self.earlier_steps + 1, self.rounds + was_taken
            return
        with self.driver.held():
            if not self._has_sought_island:  # DDP shows itself in a forward pass
                self.island, self._has_sought_island = Island(self.table, self.parameters), True
                rounds.island = self.island.first_rank(self.engine.rank)
            self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
            self.steps += was_taken
            missed_rounds = self._tick(was_taken)
            while rounds.schedule.leaves_at(rounds.pushed) <= rounds.clock:
                self._offer()
            self._land(until_clock=rounds.clock)
            self._follow_leader()
            if rounds.is_joining and rounds.pushed > self.pushed_at_welcome:  # it knows where the others are
                rounds.set_joining(False)
            if self.has_free_rounds:
                self._leave_spares(missed_rounds)

    @property
    def wants_regrouping(self) -> bool:
        engine = self.engine
        has_deaths = len(engine.pacing.ranks) < engine.size
        is_elastic = self.may_regroup and bool(engine.config.min_workers) and engine.has_scheduler
        return is_elastic and (self.driver.rounds.is_summoned or has_deaths or engine.must_leave)

    def _tick(self, was_taken: bool) -> int:
        """Returns how many rounds this rank has missed."""
        rounds = self.driver.rounds
        own, clock = max(rounds.clock, rounds.called.clock) + 1, rounds.next_clock()
        if self.has_free_rounds or self.engine.config.min_workers:
            clock, wish = self.island.highest("clock", [clock, self.wants_regrouping])
            self.is_regroup_due = bool(wish)
        if not was_taken or own > rounds.clock + 1:
            self._skips = hash((self._skips, self.job_steps))
        rounds.clock, self.missed_steps = clock, self.missed_steps + clock - own
        has_sent_zeros = bool(self.unlanded) or any(not parcel.is_own for parcel in self.driver.log)
        return (clock - own) * len(self.fragments) // rounds.schedule.steps + 1 if clock > own or has_sent_zeros else 0

    def _leave_spares(self, missed_rounds: int) -> None:
        """The next rounds may close before this rank's next step, so its work so far stands ready for them."""
        rounds, count = self.driver.rounds, len(self.fragments)
        if missed_rounds:
            self._behind_until, self._lookahead = rounds.pushed + 4 * count, min(count, 2 * missed_rounds)
        if rounds.pushed < self._behind_until and not self._follows:
            upcoming = map(rounds.schedule.fragment, range(rounds.pushed, rounds.pushed + self._lookahead))
            ready = (f for f in upcoming if self.work_in(self.fragments[f]) and not self._is_under_way(f))
            self.driver.spares = {fragment: self._pack(fragment, keeps_base=True, span=0) for fragment in ready}

    def _is_under_way(self, fragment: int) -> bool:
        return any(parcel.is_own and parcel.fragment == fragment for parcel in self.driver.log)

    def _offer(self, is_last: bool = False) -> None:
        driver, rounds = self.driver, self.driver.rounds
        self._land(until_round=rounds.pushed - len(self.fragments))
        fragment = rounds.schedule.fragment(rounds.pushed)
        blocks = not (rounds.schedule.delay or self.has_free_rounds or is_last)
        # While it blocks the weights stand still, so they need no copy.
        parcel = self._pack(fragment, not blocks, rounds.span(self.work_in(self.fragments[fragment])))
        if isinstance(self.outer, ShownWeights) and not is_last:
            # Only then, since unlike CPUs may round an outer step differently.
            parcel.mark = 1 + (self.outer.were_edited and self.outer.digest(self.fragments[fragment]) % (1 << 30))
            parcel.shares[_MARK], parcel.shares[_MARKERS] = parcel.mark, 1
        driver.offer(parcel)
        if blocks:
            while len(driver.log) > 1:
                self._add_to_anchors()
            self._add_to_anchors(keeps_base=False)
            self.outer.reset(self.fragments[fragment])

    def _pack(self, fragment: int, keeps_base: bool, span: int) -> Parcel:
        parcel, work = self._sender.parcel(fragment, is_own=True), self.work_in(self.fragments[fragment])
        for parameter, change in parcel.values():
            self.outer.write_change(parameter, change)
        is_finite = self.is_finite(parcel.buffers)
        if not is_finite:
            self.outer.drop_non_finite()
        elif keeps_base:
            parcel.bases = {parameter: self.outer.own(parameter).clone() for parameter, _ in parcel.values()}
        copies = 0 if self._follows or not is_finite else self.island.size if self._has_leader else 1
        for buffer in parcel.buffers if copies > 1 else ():
            buffer.mul_(copies)
        parcel.steps, parcel.signals[_SURVEY] = self.steps, self.wants_survey
        return self._sender.seal(parcel, work * copies, span)

    def zeros(self, fragment: int) -> Parcel:
        return self._sender.parcel(fragment, is_own=False)

    def push(self, number: int, payload: Parcel, when_done: Callable[[], None]) -> None:
        if payload.is_own:
            self.outer.bases, payload.bases = self.outer.bases | payload.bases, {}
            self.counted |= dict.fromkeys(self.fragments[payload.fragment], payload.steps)
        self._sender.push(number, payload, when_done)

    def _add_to_anchors(self, keeps_base: bool = True) -> None:
        self.driver.await_round(self.driver.log[0])
        parcel = self.driver.log.popleft()
        has_work = bool(parcel.shares[WORK])
        if parcel.mark and abs(parcel.shares[_MARK] / parcel.shares[_MARKERS] - parcel.mark) > 1e-4:
            raise SetupError(
                f"{self.table.prefix}: the script changes the weights outside optimizer.step(), and not in the same "
                "way on every machine, as when it applies gradients by hand: train this script in lockstep"
            )
        self.outer_steps[parcel.fragment] += has_work
        for parameter, change in self._sender.results(parcel):
            self.outer.take_step(parameter, change, has_work, keeps_base)
        if parcel.signals[_SURVEY]:
            self._survey_at = min(self._survey_at, self.driver.rounds.schedule.lands_at(parcel.number))
        self.round_seconds.extend([parcel.seconds] * bool(parcel.seconds))
        self.unlanded.append(parcel.number)

    def make_room(self) -> None:
        """On the engine's thread, so that a worker that has paused neither holds the others up nor piles rounds up."""
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            while self.driver.log and self.driver.log[0].wait(0):
                self._add_to_anchors()

    def catch_up(self) -> None:
        """The engine has done that."""

    def _land(self, until_clock: float = -1, until_round: float = -1) -> None:
        log, schedule, is_eager = self.driver.log, self.driver.rounds.schedule, self._is_eager

        def is_due(number: int) -> bool:
            return number <= until_round or schedule.lands_at(number) <= until_clock

        while log and (is_due(log[0].number) or (is_eager and log[0].wait(0))):
            self._add_to_anchors()
        while self.unlanded and (is_eager or is_due(self.unlanded[0])):
            fragment = schedule.fragment(self.unlanded.popleft())
            if not self._is_under_way(fragment):  # or its progress would be missing until that round is back
                self.outer.adopt(self.fragments[fragment])
                self._landed.add(fragment)
            if fragment == len(self.fragments) - 1:
                self.rounds += 1
                self.engine.count_step()

    def _follow_leader(self) -> None:
        """Wherever any copy has landed a round."""
        if self._has_leader:
            landed = self.island.highest("landed", [index in self._landed for index in range(len(self.fragments))])
            moved = itertools.chain(*itertools.compress(self.fragments, landed))
            self.island.copy_from_first([(self.table.names[parameter], parameter) for parameter in moved])
        self._landed.clear()

    def settle(self) -> None:
        """Shown weights change only at a step that all ranks share. Anchors alone may at any time."""
        with self.driver.held():
            for parcel in list(self.driver.log):
                self.driver.await_round(parcel) if self.table.is_model else self._add_to_anchors()

    def jump_to_job(self) -> None:
        """To its clock and the rounds that are done, without a step."""
        rounds = self.driver.rounds
        clock = max(rounds.clock, rounds.schedule.leaves_at(rounds.pushed - 1))
        self.missed_steps, rounds.clock = self.missed_steps + clock - rounds.clock, clock
        self._land(until_clock=clock)

    def end_pause(self) -> bool:
        """Call it while calls are held. True if every rank has paused, and then all rounds have landed."""
        if has_met := self.driver.end_rest().together:
            self._land(until_round=self.driver.rounds.pushed)
            self._follow_leader()
            self._survey_at = math.inf
        return has_met

    @property
    def is_survey_due(self) -> bool:
        return self._survey_at <= self.driver.rounds.clock

    def meet_for_survey(self) -> bool:
        rounds, self._survey_at = self.driver.rounds, math.inf
        self.driver.begin_rest(SURVEYING)
        if has_met := self.end_pause():
            [rounds.clock] = self.table.holders.vote(f"{self.table.holders_prefix} (clock)", [rounds.clock]).wait()
        return has_met

    def follow(self, planned: PlannedPace) -> None:
        """On all ranks, with no round under way."""
        with self.driver.held():
            if self.in_lockstep:  # in which unlike devices may have rounded their steps differently
                self.leave_lockstep()
                self.share(self.outer.anchors.values())
                self.outer.show_anchors()
            if planned.lockstep:
                self._reschedule(PlannedPace(1))
                self._offer()
                self._land(until_round=self.driver.rounds.pushed)
                self.share(self.outer.anchors.values())
            self._reschedule(planned)
            if planned.lockstep:
                self._enter_lockstep()

    def _reschedule(self, planned: PlannedPace | None, is_apart: bool = False) -> None:
        rounds, self.planned, self.is_apart = self.driver.rounds, planned, is_apart
        rounds.schedule = self.schedule_from(rounds.pushed, rounds.clock)
        self.prepare()

    def _enter_lockstep(self) -> None:
        self._keep_only_anchors()
        self.outer.anchors, self.counted = {}, dict.fromkeys(self.parameters, self.steps)
        for optimizer in self.alive_optimizers():
            share_inner_state(self.table, optimizer, with_groups=True)

    def leave_lockstep(self) -> None:
        """For a period of one, in which ranks may skip steps, finish, come and go."""
        if self.in_lockstep:
            if self.driver.is_running:
                self.outer.begin(self.parameters, has_progress=False)
            self._reschedule(self.planned, is_apart=True)

    def _keep_only_anchors(self) -> None:
        self.outer.reset(self.parameters)
        self.outer.show_anchors()
        self.outer.end()

    def retire(self) -> None:
        """Sends all its work, and follows the others' rounds from then on."""
        with self.driver.held():
            if not self.driver.rounds.is_resting:
                self.leave_lockstep()
                while self.work_in(self.parameters):
                    self._offer(is_last=True)
                self.driver.begin_rest(FINISHED)

    def finish(self) -> None:
        with self.driver.held():
            self.retire()
            is_whole, rounds = self.driver.end_rest().whole, self.driver.rounds
            self._land(until_round=rounds.pushed)
            if is_whole:  # a newcomer's anchors may have been rounded differently, and a script may edit weights
                self.share(self.outer.anchors.values())
                [steps] = self.table.holders.vote(f"{self.table.holders_prefix} (clock)", [self.job_steps]).wait()
                self.earlier_steps = steps - rounds.clock
            self._keep_only_anchors()
            self.stop()

    def interrupt(self) -> None:
        self.settle()
        self.driver.is_running = False

    def stop(self) -> None:
        """Rounds that are under way count for nothing."""
        with self.driver.held():
            while self.driver.log and self.engine.is_running:
                self.driver.await_round(self.driver.log.popleft())
            self.driver.log.clear()
            self.driver.is_running = self.driver.rounds.is_joining = self.is_apart = False
            self.outer.end()
            self.steps, self.counted = 0, {}
            self.rewind()
            self.prepare()
