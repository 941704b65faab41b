"""The scheduler's half of rounds. tests/simulation/test_simulated_rounds.py joins it to the workers' half."""

import collections
import random

import pytest

from psrt import PeerTimeoutError, ProtocolError
from psrt.protocol.messages import Notice
from psrt.protocol.pace_messages import (
    BLOCKED,
    FINISHED,
    JOINING,
    REGROUPING,
    SURVEYING,
    WAITING,
    WORKING,
    Called,
    Offered,
    Overdue,
    Resumed,
    Standing,
    Summoned,
    TurnWanted,
)
from psrt.sync.quorums import Quorums

NAME = "optimizer 0"


def offer(quorums, rank, rounds, quorum=0, island=None, run=0):
    return quorums.handle(rank, Offered(NAME, run, rounds, rank if island is None else island, quorum))


def stand(quorums, rank, activity, clock=0):
    return quorums.handle(rank, Standing(NAME, 0, activity, clock))


def ask(quorums, rank, staleness):
    return quorums.handle(rank, TurnWanted(NAME, 0, staleness))


def complain(quorums, rank, seconds):
    return quorums.handle(rank, Overdue(NAME, 0, seconds, limit=100.0))


def called(ranks, rounds, late, clock=0):
    return [(rank, Called(NAME, 0, rounds, late, clock)) for rank in ranks]


def resumed(ranks, together, whole=True):
    return [(rank, Resumed(NAME, together, whole)) for rank in ranks]


@pytest.mark.parametrize("quorum", [0, 4])
def test_without_a_quorum_that_can_be_reached_nobody_that_works_is_called(quorum):
    quorums = Quorums(range(3))
    assert offer(quorums, 0, 5, quorum) == offer(quorums, 1, 5, quorum) == offer(quorums, 2, 1, quorum) == []


def test_a_quorum_calls_the_late_once_for_the_rounds_that_enough_have_offered():
    quorums = Quorums(range(4))
    assert offer(quorums, 0, 3, quorum=2) == []
    assert offer(quorums, 1, 2, quorum=2) == called([2, 3], 2, late=True)
    assert offer(quorums, 0, 4, quorum=2) == []


def test_a_late_worker_counts_towards_the_next_quorum():
    quorums = Quorums(range(3))
    assert offer(quorums, 2, 1, quorum=2) == []
    assert offer(quorums, 0, 1, quorum=2) == called([1], 1, late=True)
    assert offer(quorums, 1, 2, quorum=2) == []
    assert offer(quorums, 2, 2, quorum=2) == called([0], 2, late=True)


def test_a_deadline_closes_its_own_round_only():
    quorums = Quorums(range(3))
    assert offer(quorums, 1, 1, quorum=3) == offer(quorums, 0, 2, quorum=3) == []
    assert offer(quorums, 1, 1, quorum=1) == called([2], 1, late=True)
    assert offer(quorums, 1, 1, quorum=1) == offer(quorums, 1, 2, quorum=3) == []


def test_the_ranks_of_an_island_count_as_one():
    quorums = Quorums(range(4))
    assert offer(quorums, 0, 1, 2, island=0) == offer(quorums, 1, 1, 2, island=0) == []
    assert offer(quorums, 2, 1, 2, island=2) == called([3], 1, late=True)


@pytest.mark.parametrize("activity", [JOINING, SURVEYING, REGROUPING, FINISHED])
def test_no_round_waits_for_a_worker_that_rests(activity):
    quorums = Quorums(range(3))
    stand(quorums, 2, activity)
    assert offer(quorums, 0, 1) == called([2], 1, late=False)


def test_a_worker_that_has_left_is_called_and_one_that_has_died_is_not():
    quorums = Quorums(range(4))
    offer(quorums, 0, 1)
    assert quorums.leave(1) == called([1], 1, late=False)
    assert quorums.lose([2]) == []
    assert offer(quorums, 0, 2, quorum=1) == called([1], 2, late=False) + called([3], 2, late=True)


def test_a_deadlock_is_broken_only_when_nobody_can_go_on():
    quorums = Quorums(range(3))
    offer(quorums, 0, 1)
    assert stand(quorums, 0, WAITING, clock=4) == stand(quorums, 1, BLOCKED, clock=3) == []
    assert stand(quorums, 2, BLOCKED, clock=3) == called([1, 2], 1, False, clock=4) + called([1, 2], 1, False)


def test_a_blocked_worker_is_excused_from_rounds_until_it_works_again():
    quorums = Quorums(range(2))
    offer(quorums, 0, 1), stand(quorums, 0, WAITING), stand(quorums, 1, BLOCKED)
    assert offer(quorums, 0, 2) == called([1], 2, late=False)
    assert stand(quorums, 1, WORKING) == offer(quorums, 0, 3) == []


@pytest.mark.parametrize("activity", [SURVEYING, REGROUPING])
def test_a_pause_ends_together_unless_a_rank_has_finished_and_a_death_does_not_hold_it(activity):
    quorums = Quorums(range(3))
    stand(quorums, 0, activity), stand(quorums, 1, activity)
    assert quorums.lose([2]) == resumed([0, 1], together=True)
    stand(quorums, 0, activity)
    assert stand(quorums, 1, FINISHED) == resumed([0], together=False)


def test_a_survey_goes_before_a_regrouping():
    quorums = Quorums(range(2))
    stand(quorums, 0, SURVEYING)
    assert stand(quorums, 1, REGROUPING) == resumed([1], together=False)
    assert stand(quorums, 1, SURVEYING) == resumed([0, 1], together=True)


def test_those_that_finish_hear_whether_a_member_has_left():
    quorums = Quorums(range(3))
    assert stand(quorums, 0, FINISHED) == stand(quorums, 1, FINISHED) == []
    assert quorums.leave(2) == resumed([0, 1], together=True, whole=False)


def test_ranks_are_summoned_once_for_each_regrouping_and_not_after_the_end():
    quorums, summons = Quorums(range(2)), [(rank, Summoned(NAME)) for rank in range(2)]
    assert stand(quorums, 0, REGROUPING) == summons
    assert quorums.summon() == []
    assert stand(quorums, 1, REGROUPING) == resumed([0, 1], together=True)
    assert quorums.summon() == summons
    stand(quorums, 0, REGROUPING), stand(quorums, 1, REGROUPING)
    stand(quorums, 0, FINISHED), stand(quorums, 1, FINISHED)
    assert quorums.summon() == []


def test_messages_of_an_earlier_run_are_ignored():
    quorums = Quorums(range(2))
    offer(quorums, 0, 7)
    assert offer(quorums, 0, 1, quorum=1, run=1) == [(1, Called(NAME, 1, 1, late=True))]
    assert offer(quorums, 1, 9, quorum=1, run=0) == []


def test_an_unknown_activity_and_too_many_names_are_refused():
    quorums = Quorums(range(1))
    with pytest.raises(ProtocolError, match="rank 0 reported an unknown activity"):
        stand(quorums, 0, FINISHED + 1)
    for index in range(4095):
        quorums.handle(0, Overdue(str(index), 0, 0.0, 1.0))
    with pytest.raises(ProtocolError, match="more than 4096"):
        quorums.handle(0, Overdue("one more", 0, 0.0, 1.0))


def test_a_long_wait_for_a_turn_names_who_is_stale():
    quorums = Quorums(range(3))
    assert ask(quorums, 0, staleness=1) == resumed([0], together=False)
    assert ask(quorums, 0, staleness=1) == ask(quorums, 2, staleness=1) == complain(quorums, 0, 59.0) == []
    text = f"rank 0 has waited 60 s for rank 1 to call step() or finish() of {NAME}"
    assert complain(quorums, 0, 60.0) == [(0, Notice(text))]
    with pytest.raises(PeerTimeoutError, match=r"rank 0 has waited 100 s for rank 1 .* the timeout is 100 s"):
        complain(quorums, 0, 100.0)
    assert ask(quorums, 1, staleness=1) == resumed([0, 2, 1], together=False)
    assert complain(quorums, 0, 200.0) == []  # it crossed with the answer


def test_a_finished_worker_waits_only_while_the_others_make_progress():
    quorums = Quorums(range(2))
    stand(quorums, 0, FINISHED), offer(quorums, 1, 1)
    assert complain(quorums, 0, 500.0) == []
    with pytest.raises(PeerTimeoutError, match="rank 0 has waited 100 s for rank 1 to call"):
        complain(quorums, 0, 600.0)


def test_random_turns_lose_no_step_keep_the_bound_and_end():
    assert sum(take_turns(random.Random(seed)) for seed in range(150)) > 100, "few turns were held back"


class Worker:
    """Takes its steps, blocks until all have, as in a barrier, and finishes."""

    def __init__(self, steps, speed):
        self.steps, self.speed, self.taken, self.seen, self.state = steps, speed, 0, 0, "computing"
        self.inbox, self.outbox = collections.deque(), collections.deque()


def take_turns(rng):
    """Returns how many were not granted at once."""
    size, staleness, turns, held_back = rng.randint(1, 5), rng.randint(1, 4), 0, 0
    quorums = Quorums(range(size))
    workers = {rank: Worker(rng.randint(0, 12), rng.choice([1, 1, 10])) for rank in range(size)}

    def deliver(replies):
        nonlocal turns
        if granted := [rank for rank, message in replies if not message.together]:
            assert all(workers[rank].state == "waiting" for rank in granted)
            assert all(turns - worker.seen < staleness for worker in workers.values() if worker.state == "computing")
            turns += len(granted)
        for rank, message in replies:
            workers[rank].inbox.append((message, turns))

    def receive(rank, worker):
        message, worker.seen = worker.inbox.popleft()
        assert worker.state == ("finishing" if message.together else "waiting")
        worker.state = "closed" if message.together else "computing"
        worker.taken += not message.together

    def act(rank, worker):
        if worker.state == "blocked":
            worker.state = "finishing"
            worker.outbox += [Standing(NAME, 0, WORKING, 0), Standing(NAME, 0, FINISHED, 0)]
        elif worker.taken < worker.steps:
            worker.state = "waiting"
            worker.outbox.append(TurnWanted(NAME, 0, staleness))
        else:
            worker.state = "blocked"
            worker.outbox.append(Standing(NAME, 0, BLOCKED, 0))

    def send(rank, worker):
        nonlocal held_back
        deliver(replies := quorums.handle(rank, message := worker.outbox.popleft()))
        held_back += isinstance(message, TurnWanted) and not replies

    def go(rank, worker):
        if rng.random() < 0.5:
            del workers[rank]
            deliver(quorums.lose([rank]))
        elif worker.state == "computing" and not worker.outbox:
            worker.state = "left"
            deliver(quorums.leave(rank))

    while True:
        released = all(worker.state not in ("computing", "waiting") for worker in workers.values())
        moves = []
        for rank, worker in workers.items():
            acts = worker.state == "computing" or (worker.state == "blocked" and released)
            possible = [(receive, bool(worker.inbox) * 5), (send, bool(worker.outbox) * 5), (act, acts * worker.speed)]
            moves += [((move, rank, worker), weight) for move, weight in possible if weight]
        if not moves:
            break
        ((move, rank, worker),) = rng.choices(*zip(*moves, strict=True))
        (go if rng.random() < 0.004 else move)(rank, worker)
    for worker in workers.values():
        assert worker.state == "left" or (worker.state, worker.taken) == ("closed", worker.steps)
    return held_back
