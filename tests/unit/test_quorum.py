"""The scheduler's turns for first-k and asynchronous training."""

import collections
import random

import pytest

from psrt import PeerTimeoutError
from psrt.protocol.messages import Notice
from psrt.protocol.pace_messages import (
    BLOCKED,
    FINISHED,
    WORKING,
    Activity,
    CaughtUp,
    Closed,
    Hurry,
    Opened,
    Overdue,
    Ready,
)
from psrt.scheduler.quorum import Quorums

NAME = "optimizer 0"


def ready(needed=2, staleness=8, shared=True, settings=""):
    return Ready(NAME, needed, staleness, shared, settings)


def test_a_round_opens_at_k_for_everyone_and_a_late_worker_goes_into_the_next():
    quorums = Quorums(range(3))
    assert quorums.handle(2, ready()) == []
    assert quorums.handle(0, ready()) == [(rank, Opened(NAME, (0, 2), "")) for rank in range(3)]
    assert quorums.handle(1, ready(settings="behind")) == []
    assert quorums.handle(2, ready(settings="ahead"))[0] == (0, Opened(NAME, (1, 2), "ahead"))


def test_a_deadline_opens_one_round_only():
    quorums, overdue = Quorums(range(3)), Overdue(NAME, 0.1, 100.0, True)
    quorums.handle(1, ready())
    assert quorums.handle(1, overdue)[0][1].contributors == (1,)
    assert quorums.handle(1, overdue) == []  # it crossed with the answer
    assert quorums.handle(1, ready()) == []


def test_a_long_wait_names_who_is_missing():
    quorums = Quorums(range(3))
    quorums.handle(0, ready(3)), quorums.handle(2, ready(3))
    ((rank, notice),) = quorums.handle(0, Overdue(NAME, 60.0, 100.0, False))
    assert (rank, type(notice)) == (0, Notice) and "for rank 1 to call step()" in notice.text
    with pytest.raises(PeerTimeoutError, match=r"rank 1 .* the timeout is 100 s"):
        quorums.handle(0, Overdue(NAME, 100.0, 100.0, False))


def test_a_finished_worker_waits_only_while_the_others_make_progress():
    quorums = Quorums(range(2))
    quorums.handle(0, Activity(NAME, FINISHED)), quorums.handle(1, ready())
    assert quorums.handle(0, Overdue(NAME, 500.0, 100.0, False)) == []
    with pytest.raises(PeerTimeoutError, match="100 s for rank 1 to call"):
        quorums.handle(0, Overdue(NAME, 600.0, 100.0, False))


class Worker:
    """Takes its steps, blocks until all have, as in a barrier, and finishes."""

    def __init__(self, steps, speed):
        self.steps, self.speed, self.contributed = steps, speed, 0
        self.state, self.hurried, self.applied = "computing", 0, 0
        self.inbox, self.outbox, self.log = collections.deque(), collections.deque(), []


@pytest.mark.parametrize("shared", [True, False])
def test_random_schedules_lose_no_step_keep_the_bound_and_end(shared):
    for seed in range(300):
        simulate(random.Random(seed), shared)


def simulate(rng, shared):
    size = rng.randint(1, 5)
    rule = ready(rng.randint(1, size + 1) if shared else 1, rng.randint(1, 4), shared)
    quorums, rounds = Quorums(range(size)), 0
    workers = {rank: Worker(rng.randint(0, 12), rng.choice([1, 1, 10])) for rank in range(size)}

    def deliver(replies):
        nonlocal rounds
        if opened := next((message for _, message in replies if isinstance(message, Opened)), None):
            for rank, worker in workers.items():
                if worker.state == "computing" or (shared and worker.state != "left"):
                    waits_for_its_own = worker.state == "ready"  # after which it applies all
                    assert waits_for_its_own or rounds - worker.applied < rule.staleness
                    assert rank not in opened.contributors or waits_for_its_own
            rounds += 1 if shared else len(opened.contributors)
        for rank, message in replies:
            workers[rank].inbox.append((message, rounds))

    def receive(rank, worker):
        message, rounds_then = worker.inbox.popleft()
        if isinstance(message, Opened):
            worker.log.append(message.contributors)
            if rank in message.contributors:
                worker.state, worker.applied, worker.hurried = "computing", rounds_then, 0
                worker.contributed += 1
        elif isinstance(message, Hurry):
            worker.hurried = message.rounds
        else:
            assert isinstance(message, Closed) and worker.state == "finishing"
            worker.state = "closed"

    def act(rank, worker):
        if worker.state == "computing":
            more = worker.contributed < worker.steps
            worker.state = "ready" if more else "blocked"
            worker.outbox.append(rule if more else Activity(NAME, BLOCKED))
        elif worker.hurried > worker.applied:
            worker.applied = worker.hurried
            worker.outbox.append(CaughtUp(NAME, worker.applied))
        else:
            worker.state = "finishing"
            worker.outbox += [Activity(NAME, WORKING), Activity(NAME, FINISHED)]

    def send(rank, worker):
        deliver(quorums.handle(rank, worker.outbox.popleft()))

    def go(rank, worker):
        if rng.random() < 0.5:
            del workers[rank]
            deliver(quorums.lose([rank]))
        elif worker.state == "computing" and not worker.outbox:
            worker.state = "left"
            deliver(quorums.leave(rank))

    while True:
        released = all(worker.state not in ("computing", "ready") for worker in workers.values())
        moves = []
        for rank, worker in workers.items():
            hurried = worker.state in ("blocked", "finishing") and worker.hurried > worker.applied
            acts = worker.state == "computing" or hurried or (worker.state == "blocked" and released)
            possible = [(receive, bool(worker.inbox) * 5), (send, bool(worker.outbox) * 5), (act, acts * worker.speed)]
            moves += [((move, rank, worker), weight) for move, weight in possible if weight]
        if not moves:
            break
        ((move, rank, worker),) = rng.choices(*zip(*moves, strict=True))
        (go if rng.random() < 0.004 else move)(rank, worker)
    for worker in workers.values():
        assert worker.state == "left" or (worker.state, worker.contributed) == ("closed", worker.steps)
    assert not shared or len({tuple(worker.log) for worker in workers.values()}) <= 1
