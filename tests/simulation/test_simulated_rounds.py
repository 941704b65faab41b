"""The real `Rounds`, `Quorums` and `Tuner` in virtual time, with workers that drive them as the pacers do.

A parcel holds the numbers of its worker's steps in place of values, so the oracles are exact. A script is a generator
that yields what it waits for.
"""

import collections
import contextlib
import heapq
import itertools
import math
import random
from dataclasses import dataclass, field

import pytest
from simulation import Deadlock

from psrt.protocol.messages import Notice
from psrt.protocol.pace_messages import BLOCKED, FINISHED, SURVEYING, WAITING, Called, Standing
from psrt.sync.quorums import Quorums
from psrt.sync.rounds import Quorum, Rounds
from psrt.sync.schedule import Schedule, cut
from psrt.sync.tuner import Tuner

SIZES = [5, 3, 2, 2]  # of the model's tensors
POLL_SECONDS, PAUSE_SECONDS, DEADLOCK_SECONDS = 0.5, 8.0, 100.0
SEEDS = range(60)


@dataclass(eq=False)
class Parcel:
    fragment: int
    steps: dict = field(default_factory=dict)  # by tensor; none in zeros
    span: int = 0
    wants_survey: bool = False
    number: int = 0
    pushed_at: float = 0.0
    result: dict | None = None  # by rank: the parcels of its round


class Job:
    def __init__(self, rng, size):
        self.rng, self.now, self.progress_at, self.seen = rng, 0.0, 0.0, collections.Counter()
        self.quorums, self.workers, self.alive = Quorums(range(size)), [], set(range(size))
        self.open_rounds, self.meetings = collections.defaultdict(dict), collections.defaultdict(dict)
        self._events, self._order, self._arrivals = [], itertools.count(), collections.defaultdict(float)
        self._latency = rng.choice([0.002, 0.05, 0.5])

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def send(self, link, action, *arguments):
        """Each link keeps its order."""
        self._arrivals[link] = max(self._arrivals[link], self.now + self.rng.expovariate(1 / self._latency))
        self.at(self._arrivals[link], action, *arguments)

    def on_request(self, rank, message):
        if isinstance(message, Standing):
            self.seen[message.activity] += 1
        self.reply(self.quorums.handle(rank, message))

    def reply(self, replies):
        for rank, message in replies:
            if not isinstance(message, Notice):
                self.seen["deadlocks broken"] += isinstance(message, Called) and message.clock > 0
                self.send(("from scheduler", rank), self.workers[rank].hear, message)

    def on_push(self, rank, parcel):
        if rank in self.alive:
            assert rank not in self.open_rounds[parcel.number]
            self.open_rounds[parcel.number][rank] = parcel
            self.close_rounds()

    def close_rounds(self):
        for number in sorted(self.open_rounds):
            if self.alive <= self.open_rounds[number].keys():
                parcels = self.open_rounds.pop(number)
                for rank, parcel in parcels.items():
                    self.send(("from server", rank), self.workers[rank].on_result, parcel, parcels)

    def kill(self, rank):
        self.seen["deaths"] += 1
        self.alive.remove(rank)
        self.send(("to scheduler", rank), lambda: self.reply(self.quorums.lose([rank])))
        self.close_rounds()

    def run(self):
        for worker in self.workers:
            worker.advance()
        while self._events and self.now < self.progress_at + DEADLOCK_SECONDS:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        if stuck := [worker.rank for worker in self.workers if worker.rank in self.alive and worker.script]:
            raise Deadlock(f"ranks {stuck} never end")
        assert not self.open_rounds


class Worker:
    """`RoundDriver`'s part. The script has a barrier between its `phases`, each of so many steps."""

    def __init__(self, job, quorum, phases):
        self.job, self.rank, self.phases = job, len(job.workers), phases
        self.rounds, self.log, self.spares = Rounds("model", quorum, timeout=1e6), collections.deque(), {}
        self.rounds.island, self.steps, self.applied, self.fate = self.rank, 0, [], "finishes"
        self.holds, self.received, self.alarm, self.is_running = 0, 0, math.inf, True
        self.script, self.condition, self.is_polled = self.train(), lambda: True, False
        job.workers.append(self)

    def train(self):
        job, rng = self.job, self.job.rng
        seconds = rng.choice([0.1, 0.1, 0.3, 1.0])
        for phase, steps in enumerate(self.phases):
            if phase:
                yield from self.barrier(phase)
            for _ in range(steps):
                seconds = rng.choice([0.1, 0.3, 1.0]) if rng.random() < 0.03 else seconds
                yield from self.sleep(PAUSE_SECONDS if rng.random() < 0.02 else seconds * rng.uniform(0.9, 1.1))
                self.steps, job.progress_at = self.steps + 1, job.now
                with self.held():
                    yield from self.step()
        if self.fate == "dies":
            job.kill(self.rank)
        elif self.fate == "exits":
            job.send(("to scheduler", self.rank), lambda: job.reply(job.quorums.leave(self.rank)))
        else:
            with self.held():
                yield from self.finish()
                self.is_running = False

    def advance(self):
        if self.rank in self.job.alive:
            self.update()
            while self.script and self.condition():
                if (condition := next(self.script, None)) is None:
                    self.script = None
                self.condition = condition

    def update(self):
        job, rounds = self.job, self.rounds
        while self.is_running and not self.holds:
            fragment = rounds.schedule.fragment(rounds.pushed)
            if not rounds.is_called(job.now, fragment in self.spares):
                break
            if len(self.log) >= rounds.backlog:
                self.make_room()
            if len(self.log) >= rounds.backlog:
                break
            job.seen["spares" if fragment in self.spares else "zeros"] += 1
            self.push(self.spares.pop(fragment, None) or Parcel(fragment))
        for message in rounds.outbox:
            job.send(("to scheduler", self.rank), job.on_request, self.rank, message)
        rounds.outbox.clear()
        if rounds.alarm < self.alarm:
            self.alarm = rounds.alarm
            job.at(max(job.now, self.alarm), self.on_time)

    def on_time(self):
        self.alarm = math.inf
        self.rounds.on_time(self.job.now)
        self.advance()

    def hear(self, message):
        self.rounds.hear(message, self.job.now)
        self.advance()

    def on_result(self, parcel, parcels):
        parcel.result, self.received, self.job.progress_at = parcels, self.received + 1, self.job.now
        self.advance()

    def push(self, parcel):
        parcel.number, parcel.pushed_at = self.rounds.pushed, self.job.now
        self.job.send(("to server", self.rank), self.job.on_push, self.rank, parcel)
        self.log.append(parcel)
        self.rounds.pushed += 1
        assert len(self.log) <= self.rounds.backlog, "rounds pile up"

    def offer(self, parcel):
        self.push(parcel)
        self.rounds.offered(self.job.now)
        self.update()

    def apply(self):
        parcel = self.log.popleft()
        assert {other.fragment for other in parcel.result.values()} == {parcel.fragment}
        contributions = {rank: other.steps for rank, other in parcel.result.items() if other.steps}
        span = max(other.span for other in parcel.result.values())
        self.applied.append((parcel.number, self.rounds.schedule, contributions, span))
        return parcel

    def apply_finished(self):
        while self.log and self.log[0].result:
            self.apply()

    @contextlib.contextmanager
    def held(self):
        self.holds, self.spares = self.holds + 1, {}
        yield
        self.holds -= 1
        self.update()

    def sleep(self, seconds):
        self.job.at(end := self.job.now + seconds, self.advance)
        yield lambda: self.job.now >= end

    def poll(self):
        self.is_polled = False
        self.advance()

    def wait(self, is_over, activity=None):
        def condition():
            if activity == BLOCKED:
                self.catch_up()
                self.update()
            if is_over():
                return True
            if activity:
                self.rounds.on_waiting(activity, self.received, self.job.now)
                self.update()
            if not self.is_polled:
                self.is_polled = True
                self.job.at(self.job.now + POLL_SECONDS, self.poll)
            return False

        yield condition

    def await_oldest(self):
        if not self.log[0].result:
            yield from self.wait(lambda: self.log[0].result, WAITING)
            self.rounds.on_wait_over()
            self.update()

    def meet(self, name, value=None, activity=None):
        """A collective of all ranks."""
        values = self.job.meetings[name]
        values[self.rank] = value
        yield from self.wait(lambda: self.job.alive <= values.keys(), activity)
        return values

    def barrier(self, phase):
        yield from self.meet(("barrier", phase), activity=BLOCKED)
        self.rounds.on_wait_over()
        self.update()

    def rest(self, activity):
        self.rounds.rest(activity, self.job.now)
        holds, self.holds = self.holds, 0
        yield from self.wait(lambda: self.rounds.is_over, BLOCKED)
        self.holds = holds
        return self.rounds.end_rest()


class FirstKWorker(Worker):
    def step(self):
        yield from self.apply_logged(len(self.log) - self.rounds.backlog + 1)
        self.offer(Parcel(0, dict.fromkeys(range(len(SIZES)), range(self.steps - 1, self.steps)), span=1))
        yield from self.apply_logged(len(self.log))

    def finish(self):
        yield from self.rest(FINISHED)
        yield from self.apply_logged(len(self.log))

    def apply_logged(self, count):
        for _ in range(count):
            yield from self.await_oldest()
            self.apply()

    def make_room(self):
        if self.fate == "exits" and not self.script:
            self.apply_finished()

    def catch_up(self):
        if len(self.log) >= self.rounds.backlog:
            self.apply_finished()


class LocalStepsWorker(Worker):
    def __init__(self, job, quorum, phases, schedule, is_eager=False):
        super().__init__(job, quorum, phases)
        self.counted, self.is_eager = [0] * len(SIZES), is_eager or bool(quorum.size)
        self.wants_survey, self.survey_at, self.round_seconds = False, math.inf, []
        self.follow(schedule)

    def follow(self, schedule):
        self.rounds.schedule, self.fragments = schedule, cut(SIZES, schedule.fragments)

    def work_in(self, tensors):
        return max(self.steps - self.counted[tensor] for tensor in tensors)

    def pack(self, fragment, span):
        steps = {tensor: range(self.counted[tensor], self.steps) for tensor in self.fragments[fragment]}
        return Parcel(fragment, steps if any(steps.values()) else {}, span, self.wants_survey)

    def push(self, parcel):
        for tensor, steps in parcel.steps.items():
            self.counted[tensor] = steps.stop
        super().push(parcel)

    def apply(self):
        parcel = super().apply()
        self.round_seconds.append(self.job.now - parcel.pushed_at)
        if any(other.wants_survey for other in parcel.result.values()):
            self.survey_at = min(self.survey_at, self.rounds.schedule.lands_at(parcel.number))

    def step(self):
        rounds = self.rounds
        was_behind = rounds.next_clock() > rounds.clock + 1 or any(not parcel.steps for parcel in self.log)
        rounds.clock = rounds.next_clock()
        while rounds.schedule.leaves_at(rounds.pushed) <= rounds.clock:
            yield from self.offer_next()
        yield from self.land(until_clock=rounds.clock)
        if rounds.quorum.size and was_behind:
            idle = set(range(len(self.fragments))) - {parcel.fragment for parcel in self.log if parcel.steps}
            self.spares = {f: self.pack(f, span=0) for f in idle if self.work_in(self.fragments[f])}

    def offer_next(self, is_last=False):
        rounds = self.rounds
        yield from self.land(until_round=rounds.pushed - len(self.fragments))
        fragment = rounds.schedule.fragment(rounds.pushed)
        self.offer(self.pack(fragment, rounds.span(self.work_in(self.fragments[fragment]))))
        if not (rounds.schedule.delay or rounds.quorum.size or is_last):
            yield from self.land(until_round=rounds.pushed)

    def land(self, until_clock=-1, until_round=-1):
        while self.log:
            number, is_done = self.log[0].number, self.is_eager and self.log[0].result
            if not (is_done or number <= until_round or self.rounds.schedule.lands_at(number) <= until_clock):
                break
            yield from self.await_oldest()
            self.apply()

    def finish(self):
        while self.work_in(range(len(SIZES))):
            yield from self.offer_next(is_last=True)
        yield from self.rest(FINISHED)
        yield from self.land(until_round=self.rounds.pushed)

    def make_room(self):
        self.apply_finished()

    def catch_up(self):
        pass


class TunedWorker(LocalStepsWorker):
    """Each survey changes the period, the fragments and the delay."""

    def __init__(self, job, phases, is_eager):
        super().__init__(job, Quorum(), phases, Schedule(16), is_eager)
        self.tuner, self.survey_at, self.step_ended, self.switches = Tuner(), 4, 0.0, []

    def step(self):
        job, tuner = self.job, self.tuner
        while self.round_seconds:
            tuner.on_round(self.round_seconds.pop(0))
        tuner.on_step(job.now - self.step_ended, job.now, len(self.fragments))
        self.wants_survey = not self.switches or tuner.wants_survey(job.now)
        yield from super().step()
        if self.survey_at <= self.rounds.clock:
            self.survey_at = math.inf
            if has_met := (yield from self.rest(SURVEYING)).together:
                yield from self.switch()
            job.seen["surveys called off"] += not has_met
            tuner.on_survey(0.0, job.now, was_useful=has_met)
        self.step_ended = job.now

    def switch(self):
        rounds = self.rounds
        yield from self.land(until_round=rounds.pushed)
        self.survey_at = math.inf
        votes = yield from self.meet(("survey", len(self.switches)), (rounds.clock, some_schedule(self.job.rng)))
        rounds.clock = max(clock for clock, _ in votes.values())
        self.follow(votes[0][1]._replace(first_round=rounds.pushed, first_clock=rounds.clock))
        self.switches.append(rounds.schedule)


def some_schedule(rng):
    steps = rng.randint(1, 6)
    return Schedule(steps, rng.randint(1, len(SIZES)), rng.randint(0, steps))


def some_phases(rng, size, most):
    """By rank. Some are idle for a phase, or for all."""
    count, usual = rng.randint(1, 3), rng.randint(1, most)
    return [[rng.choice([usual, usual, rng.randint(0, usual), 0]) for _ in range(count)] for _ in range(size)]


def local_steps(rng, size):
    job, schedule = Job(rng, size), some_schedule(rng)
    for phases in some_phases(rng, size, 12):
        LocalStepsWorker(job, Quorum(), phases, schedule)
    return job


def quorum(rng, size):
    job, schedule, rule = Job(rng, size), some_schedule(rng), Quorum(rng.randint(1, size), rng.choice([0, 0.05, 2]))
    for phases in some_phases(rng, size, 12):
        LocalStepsWorker(job, rule, phases, schedule)
    job.workers[-1].fate = rng.choice(["finishes", "finishes", "dies"])
    return job


def first_k(rng, size):
    job = Job(rng, size)
    rule = Quorum(rng.randint(1, size + 1), deadline=rng.choice([None, None, 0.0, 0.2]), backlog=rng.randint(1, 4))
    for phases in some_phases(rng, size, 8):
        FirstKWorker(job, rule, phases)
    job.workers[-1].fate = rng.choice(["finishes", "finishes", "dies", "exits"])
    return job


def auto(rng, size):
    job, is_eager = Job(rng, size), rng.random() < 0.5
    for phases in some_phases(rng, size, 24) if rng.random() < 0.7 else [[50]] * size:
        TunedWorker(job, phases, is_eager)
    return job


def check(job):
    first, *others = [worker for worker in job.workers if worker.fate == "finishes"]
    assert [number for number, *_ in first.applied] == list(range(len(first.applied)))
    for worker in others:
        assert worker.applied == first.applied
        assert getattr(worker, "switches", None) == getattr(first, "switches", None)
    for worker, tensor in itertools.product(job.workers, range(len(SIZES))):
        sent = [step for _, _, parts, _ in first.applied for step in parts.get(worker.rank, {}).get(tensor, ())]
        assert sent == list(range(len(sent) if worker.fate == "dies" else sum(worker.phases)))
    job.seen["later switches"] += len(getattr(first, "switches", ())[1:])


@pytest.mark.parametrize(
    ("make", "troubles"),
    [
        (local_steps, ["zeros", "deadlocks broken"]),
        (quorum, ["zeros", "spares", "deaths", BLOCKED]),
        (first_k, ["zeros", "deaths", BLOCKED, WAITING]),
        (auto, ["zeros", "deadlocks broken", "later switches", "surveys called off"]),
    ],
    ids=["local_steps", "quorum", "first_k", "auto"],
)
def test_all_workers_apply_the_same_rounds_which_hold_each_step_once(make, troubles):
    seen = collections.Counter()
    for seed in SEEDS:
        rng = random.Random(seed)
        job = make(rng, rng.randint(2, 5))
        try:
            job.run()
            check(job)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        seen += job.seen
    assert [trouble for trouble in troubles if seen[trouble] < 5] == []


def test_the_rounds_of_each_tensor_span_as_many_steps_as_the_busiest_worker_took():
    for seed in SEEDS:
        rng = random.Random(seed)
        job, schedule, counts = Job(rng, 3), some_schedule(rng), [rng.randint(0, 15) for _ in range(3)]
        for count in counts:
            LocalStepsWorker(job, Quorum(), [count], schedule)
        job.run()
        spans = [0] * schedule.fragments
        for number, _, _, span in job.workers[0].applied:
            spans[schedule.fragment(number)] += span
        assert spans == [max(counts)] * schedule.fragments, f"seed {seed}"
