"""A worker's half of rounds."""

import math

import pytest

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
from psrt.sync.rounds import Quorum, Rounds
from psrt.sync.schedule import Schedule

NAME = "optimizer 0"


def new_rounds(timeout=1000.0, **quorum):
    return Rounds(NAME, Quorum(**quorum), timeout)


def answer(rounds, now, has_spare=False):
    """How many rounds it has pushed once it has answered every call."""
    while rounds.is_called(now, has_spare):
        rounds.pushed += 1
    return rounds.pushed


def sent(rounds):
    messages, rounds.outbox = rounds.outbox, []
    return messages


def test_each_call_of_a_late_worker_has_its_own_grace():
    rounds = new_rounds(size=2, grace=2.0)
    rounds.hear(Called(NAME, 0, 1, late=True), 10.0), rounds.hear(Called(NAME, 0, 3, late=True), 11.0)
    assert (answer(rounds, 11.5), rounds.alarm) == (0, 12.0)
    rounds.on_time(12.0)
    assert (answer(rounds, 12.0), rounds.alarm) == (1, 13.0)
    rounds.on_time(13.0)
    assert (answer(rounds, 13.0), rounds.alarm) == (3, math.inf)


def test_there_is_no_grace_for_a_worker_that_has_a_spare_or_rests():
    rounds = new_rounds(size=2, grace=2.0)
    rounds.hear(Called(NAME, 0, 1, late=True), 0.0)
    assert answer(rounds, 0.0, has_spare=True) == 1
    rounds.hear(Called(NAME, 0, 2, late=True), 0.0), rounds.hear(Called(NAME, 0, 3, late=False), 0.0)
    assert answer(rounds, 0.0) == 3


def test_a_call_that_crossed_with_the_workers_own_push_asks_nothing_more():
    rounds = new_rounds(size=2)
    rounds.pushed = 2
    rounds.hear(Called(NAME, 0, 2, late=True), 0.0)
    assert answer(rounds, 9.0) == 2


def test_a_call_holds_for_its_own_run_only():
    rounds = new_rounds()
    rounds.hear(Called(NAME, 1, 2, late=False, clock=7), 0.0)
    assert (answer(rounds, 0.0), rounds.next_clock()) == (0, 1)
    rounds.run = 1
    assert (answer(rounds, 0.0), rounds.next_clock()) == (2, 8)
    rounds.hear(Called(NAME, 1, 5, late=False), 0.0)
    rounds.run, rounds.pushed = 2, 0
    assert (answer(rounds, 0.0), rounds.next_clock()) == (0, 1)
    rounds.hear(Called(NAME, 2, 1, late=False), 0.0)
    assert answer(rounds, 0.0) == 1


def test_at_its_deadline_an_offer_is_repeated_once_with_a_quorum_of_one():
    rounds = new_rounds(size=3, deadline=0.5)
    rounds.pushed, rounds.island = 4, 2
    rounds.offered(10.0), rounds.on_time(10.25)
    assert (sent(rounds), rounds.alarm) == ([Offered(NAME, 0, 4, 2, 3)], 10.5)
    rounds.pushed = 5  # zeros, which are no offer
    rounds.on_time(10.5), rounds.on_time(11.0)
    assert (sent(rounds), rounds.alarm) == ([Offered(NAME, 0, 4, 2, 1)], math.inf)


def test_a_worker_that_is_called_takes_the_jobs_clock():
    rounds = new_rounds(size=1)
    rounds.schedule, rounds.clock = Schedule(4), 2
    assert rounds.next_clock() == 3
    rounds.hear(Called(NAME, 0, 3, late=True), 0.0)
    assert rounds.next_clock() == 12
    rounds.hear(Called(NAME, 0, 3, late=False, clock=14), 0.0), rounds.hear(Called(NAME, 0, 3, late=False), 0.0)
    assert rounds.next_clock() == 15


@pytest.mark.parametrize(
    ("pushed", "clock", "work", "span"),
    [(0, 2, 9, 9), (2, 6, 4, 4), (2, 6, 1, 1), (2, 6, 6, 4), (2, 9, 9, 4), (2, 5, 5, 3)],
    ids=["first round", "on time", "skipped steps", "missed a round", "clock has jumped", "last round"],
)
def test_a_round_spans_the_jobs_steps_since_its_fragment_last_left(pushed, clock, work, span):
    rounds = new_rounds()
    rounds.schedule, rounds.pushed, rounds.clock = Schedule(4, fragments=2), pushed, clock
    assert rounds.span(work) == span


@pytest.mark.parametrize("is_joining", [False, True])
def test_the_scheduler_hears_only_of_waits_in_which_nothing_arrives(is_joining):
    rounds = new_rounds()
    rounds.is_joining, rounds.clock = is_joining, 5
    for now in range(5):
        rounds.on_waiting(WAITING, received=now, now=now)
    assert not rounds.on_wait_over() and sent(rounds) == []
    rounds.on_waiting(BLOCKED, 4, 10.0), rounds.on_waiting(BLOCKED, 4, 10.5)
    assert sent(rounds) == []
    rounds.on_waiting(BLOCKED, 4, 11.0), rounds.on_waiting(BLOCKED, 4, 11.5)
    assert rounds.on_wait_over()
    assert sent(rounds) == [Standing(NAME, 0, BLOCKED, 5), Standing(NAME, 0, JOINING if is_joining else WORKING, 5)]


def test_a_rest_is_not_reported_as_a_blocked_wait():
    rounds = new_rounds()
    rounds.rest(FINISHED, 0.0), rounds.on_waiting(BLOCKED, 0, 0.0), rounds.on_waiting(BLOCKED, 0, 5.0)
    assert sent(rounds) == [Standing(NAME, 0, FINISHED, 0)]


@pytest.mark.parametrize("together", [False, True])
def test_a_shared_rest_is_over_only_once_every_call_is_answered(together):
    rounds = new_rounds()
    rounds.rest(SURVEYING, 0.0)
    assert rounds.is_resting and not rounds.is_over
    rounds.hear(Called(NAME, 0, 2, late=False), 0.0), rounds.hear(Resumed(NAME, together), 0.0)
    assert rounds.is_over is not together
    assert answer(rounds, 0.0) == 2 and rounds.is_over
    assert rounds.end_rest() == Resumed(NAME, together) and not rounds.is_resting


@pytest.mark.parametrize(("timeout", "interval"), [(1000.0, 60.0), (5.0, 5.0)])
@pytest.mark.parametrize("is_turn", [False, True])
def test_a_waiting_worker_reminds_the_scheduler_until_it_is_resumed(is_turn, timeout, interval):
    rounds = new_rounds(timeout)
    rounds.ask_for_turn(3, 100.0) if is_turn else rounds.rest(FINISHED, 100.0)
    assert sent(rounds) == [TurnWanted(NAME, 0, 3) if is_turn else Standing(NAME, 0, FINISHED, 0)]
    rounds.on_time(rounds.alarm), rounds.on_time(rounds.alarm)
    assert sent(rounds) == [Overdue(NAME, 0, interval, timeout), Overdue(NAME, 0, 2 * interval, timeout)]
    rounds.hear(Resumed(NAME, together=False), 300.0)
    assert rounds.alarm == math.inf


@pytest.mark.parametrize(
    ("activity", "together", "stands"),
    [(REGROUPING, True, False), (FINISHED, True, False), (REGROUPING, False, True), (SURVEYING, True, True)],
)
def test_a_summons_stands_until_all_have_regrouped_or_finished(activity, together, stands):
    rounds = new_rounds()
    rounds.hear(Summoned(NAME), 0.0), rounds.rest(activity, 0.0), rounds.hear(Resumed(NAME, together), 0.0)
    assert rounds.is_summoned is stands
