"""DiLoCo: steps alone, and outer steps on the workers' mean change, a fragment of the model at a time."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from psrt.compression.sparsifiers import SparseLoCo
from psrt.compression.spec import parse_spec
from psrt.protocol.pace_messages import FINISHED, JOINING, PAUSED, WORKING
from psrt.torch._codecs.shares import machines_of
from psrt.torch._gradients.digests import ballot, disputed
from psrt.torch._relaxed import stream_state
from psrt.torch._relaxed.islands import Island
from psrt.torch._relaxed.outer_weights import OuterWeights, own_part
from psrt.torch._relaxed.pacer import Pacer
from psrt.torch._relaxed.paces import LocalSteps
from psrt.torch._relaxed.parcels import Parcel, ParcelSender
from psrt.worker.relaxed.schedule import Schedule, cut
from psrt.worker.relaxed.stream_rounds import Round, StreamRounds

REGROUP = 0  # a place in the signals
_LONG_PERIOD, _HIGH_GAIN = 100, 1.5


class LocalStepsPacer(Pacer[LocalSteps]):
    """A round is pushed, then absorbed into the anchors, and then it lands in the parameters."""

    averages = True
    island: Island
    _sender: ParcelSender

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        pace, gradients = self.pace, self.gradients
        self.stream: StreamRounds[Parcel] = StreamRounds(
            self.engine, gradients.holders_prefix, gradients.prefix, self._absorb_finished
        )
        self.stream.schedule = Schedule(pace.steps, pace.fragments, pace.delay)
        self.stream.quorum, self.stream.grace = pace.quorum or 0, pace.grace
        self.outer = OuterWeights(pace.lr, pace.momentum)
        self.fragments: list[list[torch.Tensor]] = []
        self.absorbed: collections.deque[int] = collections.deque()  # the rounds that have yet to land
        self.outer_steps: collections.Counter[int] = collections.Counter()  # by fragment
        self.steps = 0  # of its own
        self.counted: dict[torch.Tensor, int] = {}  # how many of them each parameter has sent
        self.earlier_steps = 0  # the job's, before this run's clock started
        self.missed_steps = 0  # by which the clock has jumped, for a sampler to take
        self.may_regroup = self._has_residuals = False
        self.wishes: dict[int, int] = {}  # by signal: the clock at which all ranks act on it
        self.pushed_at_welcome, self.is_being_welcomed = 0, False
        self._behind_until = self._lookahead = 0  # in rounds
        self._landed: set[int] = set()  # fragments, in this step

    def warn_of_settings(self) -> None:
        pace = self.pace
        if (pace.quorum or 0) > self.engine.size and not self.engine.config.min_workers:
            self.gradients.log(f"the quorum of {pace.quorum} exceeds the job's size, so every round waits for all")
        if pace.momentum and pace.lr / (1 - pace.momentum) > _HIGH_GAIN and pace.steps < _LONG_PERIOD:
            self.gradients.log(
                f"outer momentum {pace.momentum:g} at lr {pace.lr:g} moves the weights "
                f"{pace.lr / (1 - pace.momentum):.2g} times as far as the workers went, which with a period of "
                f"{pace.steps} steps is likely to slow training: try LocalSteps({pace.steps}, lr=1, momentum=0)"
            )

    @property
    def job_steps(self) -> int:
        return self.earlier_steps + self.stream.clock

    @property
    def is_eager(self) -> bool:
        """Whether a round lands as soon as it is done, so that ranks differ in when."""
        return bool(self.pace.quorum)

    @property
    def _has_leader(self) -> bool:
        """Copies must stay alike, so one of them speaks for all, and the rest take its weights."""
        return self.island.has_copies and self.is_eager

    @property
    def _follows(self) -> bool:
        return self._has_leader and self.stream.island != self.engine.rank

    def work_in(self, parameters: Sequence[torch.Tensor]) -> int:
        return max((self.steps - self.counted.get(parameter, 0) for parameter in parameters), default=0)

    def start(self, parameters: list[torch.Tensor]) -> None:
        outer = self.outer
        super().start(parameters)
        self.counted = {parameter: self.counted.get(parameter, self.steps) for parameter in parameters}
        has_progress = bool(self.work_in(parameters) or outer.bases)  # from a checkpoint
        outer.begin(parameters, has_progress)
        self._agree_on_the_next_round()
        self.share(list(outer.anchors.values()))
        if outer.momentum:
            self.share([outer.momenta[parameter] for parameter in parameters], "momentum")
        if not has_progress:
            outer.reset(parameters)
        self.enter(parameters)

    def _agree_on_the_next_round(self) -> None:
        """Ranks may have loaded checkpoints of different moments, or only some may have."""
        stream, name = self.stream, f"{self.gradients.holders_prefix} (next round)"
        if any(disputed(self.gradients.holders.vote(name, ballot([stream.pushed, *stream.schedule])).wait())):
            self.outer.adopt(self.parameters)
            self.rewind(min(self.work_in(self.parameters), self.pace.steps - 1))

    def rewind(self, clock: int = 0) -> None:
        stream, pace = self.stream, self.pace
        self.earlier_steps += stream.clock - clock
        stream.schedule, stream.clock, stream.pushed = Schedule(pace.steps, pace.fragments, pace.delay), clock, 0
        self.absorbed.clear()
        self.wishes.clear()
        self._behind_until = 0

    def resumes(self, saved: Schedule, tensors: int) -> bool:
        pace = self.pace
        return (saved.steps, min(saved.fragments, tensors), saved.delay) == (
            pace.steps,
            min(pace.fragments, tensors),
            pace.delay,
        )

    def enter(self, parameters: list[torch.Tensor]) -> None:
        """From here on the engine answers calls."""
        self.parameters = parameters
        if not hasattr(self, "island"):
            self.island = Island(self.gradients, parameters)
        with self.stream.held():
            self.stream.run = self.runs
            self.prepare()

    def prepare(self) -> None:
        """After a change of the schedule, the codecs or the ranks, while no round is under way."""
        stream, gradients = self.stream, self.gradients
        self.check_codecs()
        tensors = cut([parameter.numel() for parameter in self.parameters], stream.schedule.fragments)
        self.fragments = [[self.parameters[index] for index in indices] for indices in tensors]
        stream.schedule = stream.schedule._replace(fragments=len(tensors))
        stream.island = self.island.first_rank(self.engine.rank)
        codecs = {parameter: parse_spec(gradients.tensor(parameter).codec) for parameter in self.parameters}
        self._has_residuals |= any(codec.stateful for codec in codecs.values())  # they outlast a change of codec
        has_servers = gradients.crosses_servers
        self._over_senders = {p for p, codec in codecs.items() if isinstance(codec, SparseLoCo) and has_servers}
        stream.sender = self._sender = self._new_sender()

    def _new_sender(self) -> ParcelSender:
        signals = min(1, self.engine.config.min_workers)
        return ParcelSender(self.gradients, self.fragments, self._share_count(), signals, timed=False)

    def _share_count(self) -> int:
        """The weight, and for a codec that averages over senders, a place for each rank to say that it is one."""
        return 1 + self.engine.size * bool(self._over_senders)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        with self.stream.held():
            while self.stream.spares_pushed:
                self._count_as_sent(self.stream.spares_pushed.pop(0))
            yield

    def step(self, *args: Any, **kwargs: Any) -> Any:
        loss = self.plain_step(*args, **kwargs)
        self.steps += 1
        self.skip()
        return loss

    def skip(self) -> None:
        """The clock goes on, so that no rank waits for a step that this one will never take."""
        stream = self.stream
        with self.at_work():
            called = self._tick()
            while stream.schedule.leaves_at(stream.pushed) <= stream.clock:
                self._offer()
            self._land(until_clock=stream.clock)
            if self._has_leader:
                self._follow_leader()
            self.stop_joining()
            if self.pace.quorum:
                self._leave_spares(called)

    def stop_joining(self) -> None:
        """Once a round has shown a newcomer where the others are."""
        if self.stream.activity == JOINING and self.stream.pushed > self.pushed_at_welcome:
            self.stream.set_joining(False)

    def _tick(self) -> int:
        """A rank that has been called for rounds is behind, and takes the job's clock. Returns how many."""
        stream, called = self.stream, self.stream.called
        own = max(stream.clock, called.clock) + 1
        stream.clock = max(own, stream.schedule.leaves_at(called.rounds - 1))
        if self.pace.quorum or self.engine.config.min_workers:
            [stream.clock] = self.island.highest("clock", [stream.clock])
        self.missed_steps += stream.clock - own
        missed = (stream.clock - own) * len(self.fragments) // stream.schedule.steps
        has_sent_zeros = any(not logged.payload.is_own for logged in stream.log)
        return missed + 1 if stream.clock > own or has_sent_zeros else 0

    def _leave_spares(self, missed_rounds: int) -> None:
        """The next rounds may close before this rank's next step, so its work so far stands ready for them."""
        stream, count = self.stream, len(self.fragments)
        if missed_rounds:
            self._behind_until, self._lookahead = stream.pushed + 4 * count, min(count, 2 * missed_rounds)
        if stream.pushed < self._behind_until and not self._follows:
            upcoming = map(stream.schedule.fragment, range(stream.pushed, stream.pushed + self._lookahead))
            ready = (f for f in upcoming if self.work_in(self.fragments[f]) and not self._is_under_way(f))
            stream.spares = {fragment: self._pack(fragment, False, self.pace.steps) for fragment in ready}

    def _is_under_way(self, fragment: int) -> bool:
        return any(logged.payload.is_own and logged.payload.fragment == fragment for logged in self.stream.log)

    def _offer(self, is_last: bool = False) -> None:
        stream = self.stream
        self._land(until_round=stream.pushed - len(self.fragments))
        blocks = not (stream.schedule.delay or self.pace.quorum or is_last)
        parcel = self._pack(stream.schedule.fragment(stream.pushed), blocks, self._full_work())
        self._count_as_sent(parcel)
        stream.offer(parcel)
        if blocks:  # the weights stand still meanwhile, so they need no copy
            stream.await_round(stream.log[-1])
            while len(stream.log) > 1:
                self._absorb()
            self._absorb(keeps_base=False)
            self.outer.reset(self.fragments[parcel.fragment])

    def _full_work(self) -> int:
        """The steps that weigh 1 in the next round. A run's first and last are short, and would inflate a residual."""
        stream, schedule = self.stream, self.stream.schedule
        if not (self.pace.quorum and self._has_residuals):
            return self.pace.steps
        since = max(0, schedule.leaves_at(stream.pushed - len(self.fragments)))
        return max(1, min(stream.clock, schedule.leaves_at(stream.pushed)) - since)

    def _pack(self, fragment: int, blocks: bool, full_work: int) -> Parcel:
        parcel, work = self._sender.empty(fragment), self.work_in(self.fragments[fragment])
        weight = work / full_work if self.pace.quorum else float(work > 0)
        weight *= 0 if self._follows else self.island.size if self._has_leader else 1
        for parameter, change in parcel.values():
            self.outer.write_change(parameter, change)
            if not blocks:
                parcel.bases[parameter] = own_part(parameter).clone()
        for buffer in parcel.buffers if weight != 1 else ():
            buffer.mul_(weight)
        parcel.shares[0], parcel.steps = weight, self.steps
        if self._over_senders:
            parcel.shares[1 + self.engine.rank] = weight > 0
        self.sign(parcel)
        return self._sender.seal(parcel)

    def sign(self, parcel: Parcel) -> None:
        engine = self.engine
        if self.may_regroup and engine.config.min_workers:
            has_deaths = len(engine.pacing.ranks) < engine.size
            parcel.signals[REGROUP] = self.stream.has_arrivals or has_deaths or engine.must_leave

    def _count_as_sent(self, parcel: Parcel) -> None:
        self.outer.bases |= parcel.bases
        parcel.bases = {}
        self.counted |= dict.fromkeys(self.fragments[parcel.fragment], parcel.steps)

    def _absorb(self, keeps_base: bool = True) -> None:
        stream = self.stream
        stream.await_round(logged := stream.log[0])
        stream.log.popleft()
        self._apply(logged, keeps_base)
        for signal, is_raised in enumerate(logged.payload.signals[: self._wish_count()].tolist()):
            if is_raised:
                self.wishes.setdefault(signal, stream.schedule.lands_at(logged.number))
        self.absorbed.append(logged.number)

    def _wish_count(self) -> int:
        return 1

    def _apply(self, logged: Round[Parcel], keeps_base: bool) -> None:
        weight, *sent = logged.payload.shares.tolist()  # means, in which those that sent zeros count too
        # A machine is one sender, so a rank without work counts if its neighbour has some.
        machines = machines_of(self.gradients.group) if sent else ()
        senders = sum(len(ranks) * max(sent[rank] for rank in ranks) for ranks in machines)
        self.outer_steps[logged.payload.fragment] += weight > 0
        for parameter, values in logged.payload.values():
            change = values.to(parameter.device)
            if weight and (divisor := weight / senders if parameter in self._over_senders else weight) != 1:
                change.div_(divisor)
            self.outer.take_step(parameter, change, weight > 0, keeps_base)

    def _absorb_finished(self) -> None:
        while self.stream.log and self.stream.log[0].done:
            self._absorb()

    def _land(self, until_clock: float = -1, until_round: float = -1) -> None:
        stream = self.stream

        def is_due(number: int) -> bool:
            return number <= until_round or stream.schedule.lands_at(number) <= until_clock

        while stream.log and (is_due(stream.log[0].number) or (self.is_eager and stream.log[0].done)):
            self._absorb()
        while self.absorbed and (self.is_eager or is_due(self.absorbed[0])):
            fragment = stream.schedule.fragment(self.absorbed.popleft())
            if not self._is_under_way(fragment):  # or its progress would be missing until that round is back
                self.outer.adopt(self.fragments[fragment])
                self._landed.add(fragment)
            if fragment == len(self.fragments) - 1:
                self.rounds += 1
                self.engine.count_step()

    def _follow_leader(self) -> None:
        """Wherever any copy has landed a round."""
        landed = self.island.highest("landed", [index in self._landed for index in range(len(self.fragments))])
        moved = (parameters for parameters, has_landed in zip(self.fragments, landed, strict=True) if has_landed)
        self.island.copy_from_first([(self.gradients.names[p], p) for parameters in moved for p in parameters])
        self._landed.clear()

    def await_rounds(self) -> None:
        """Takes what is under way into the anchors, which changes no later result."""
        with self.at_work():
            while self.stream.log:
                self._absorb()

    def catch_up(self) -> None:
        """With the job's clock and with the rounds that are done, without a step."""
        stream = self.stream
        clock = max(stream.clock, stream.schedule.leaves_at(stream.pushed - 1))
        [clock] = self.island.highest("clock", [clock])
        self.missed_steps, stream.clock = self.missed_steps + clock - stream.clock, clock
        self._land(until_clock=clock)
        if self._has_leader:
            self._follow_leader()

    def is_due(self, signal: int) -> bool:
        return signal in self.wishes and self.wishes[signal] <= self.stream.clock

    def begin_pause(self) -> None:
        self.stream.begin_rest(PAUSED)

    def end_pause(self) -> bool:
        """Call it `at_work`. True if every rank has paused, and then all rounds have landed."""
        if not self.stream.end_rest():
            self.wishes.clear()
            return False
        self._land(until_round=self.stream.pushed)
        if self._has_leader:
            self._follow_leader()
        return True

    def send_all_work(self) -> None:
        while self.work_in(self.parameters):
            self._offer(is_last=True)

    def finish(self) -> None:
        stream = self.stream
        with self.at_work():
            self.send_all_work()
            stream.begin_rest(FINISHED)
            stream.end_rest()
            self._land(until_round=stream.pushed)
            self._after_last_round()
            self.stop()
            self.rewind()
            self.steps, self.counted = 0, {}

    def _after_last_round(self) -> None:
        # A newcomer's anchors may have been rounded differently, and in lockstep a forward pass may change weights.
        if (self.engine.config.min_workers or self.in_lockstep) and self.stream.all_finished:
            self.share(list(self.outer.anchors.values()))
        self.outer.reset(self.parameters)

    def refresh_anchors(self) -> None:
        """Only lockstep leaves them behind."""

    def choice_for_newcomers(self) -> Any:
        return None

    def take_choice(self, choice: Any) -> None:
        pass

    @property
    def in_lockstep(self) -> bool:
        return False

    def stop(self) -> None:
        self.stream.sender, self.stream.thread = None, None
        self.stream.activity = WORKING

    def state_dict(self) -> dict[str, Any]:
        if self.engine.failed:
            return {**super().state_dict(), **stream_state.save_without_rounds(self)}
        if self.stream.sender:
            self.await_rounds()
        with self.at_work():
            return {**super().state_dict(), **stream_state.save(self)}

    def load_state_dict(self, state: dict[str, Any], parameters: list[torch.Tensor]) -> None:
        if load := stream_state.read(self, state, parameters):
            if self.stream.sender:
                self.await_rounds()
            self.stop()
            super().load_state_dict(state, parameters)
            load()
