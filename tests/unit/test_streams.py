"""The scheduler's part in local steps, and the schedule of fragments."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psrt import PeerTimeoutError
from psrt.protocol.pace_messages import BLOCKED, FINISHED, JOINING, PAUSED, WAITING, Called, Met, Offered, Standing
from psrt.sync.quorums import Streams
from psrt.sync.schedule import Schedule, cut

NAME = "optimizer 0"


def offer(streams, rank, rounds, quorum=0, island=None, run=0):
    return streams.handle(rank, Offered(NAME, run, rounds, rank if island is None else island, quorum))


def stand(streams, rank, activity, clock=0):
    return streams.handle(rank, Standing(NAME, 0, activity, clock))


def test_without_a_quorum_nobody_that_works_is_called():
    streams = Streams(range(3))
    assert offer(streams, 0, 5) == offer(streams, 1, 5) == []


def test_a_quorum_calls_the_late_once_for_the_rounds_that_enough_have_offered():
    streams = Streams(range(4))
    assert offer(streams, 0, 3, quorum=2) == []
    assert offer(streams, 1, 2, quorum=2) == [(rank, Called(NAME, 0, 2, late=True)) for rank in (2, 3)]
    assert offer(streams, 0, 4, quorum=2) == []


def test_the_ranks_of_an_island_count_as_one():
    streams = Streams(range(4))
    assert offer(streams, 0, 1, 2, island=0) == offer(streams, 1, 1, 2, island=0) == []
    assert offer(streams, 2, 1, 2, island=2) == [(3, Called(NAME, 0, 1, late=True))]


@pytest.mark.parametrize("activity", [JOINING, FINISHED])
def test_no_round_waits_for_a_worker_that_joins_or_has_finished(activity):
    streams = Streams(range(3))
    stand(streams, 2, activity)
    assert offer(streams, 0, 1) == [(2, Called(NAME, 0, 1, late=False))]


def test_a_deadlock_is_broken_only_when_nobody_can_go_on():
    streams = Streams(range(3))
    offer(streams, 0, 1)
    assert stand(streams, 0, WAITING, clock=4) == stand(streams, 1, BLOCKED, clock=3) == []
    assert stand(streams, 2, BLOCKED, clock=3)[:2] == [(rank, Called(NAME, 0, 1, False, 4)) for rank in (1, 2)]


def test_a_pause_ends_together_unless_a_rank_has_finished_and_a_death_does_not_hold_it():
    streams = Streams(range(3))
    stand(streams, 0, PAUSED), stand(streams, 1, PAUSED)
    assert streams.lose([2]) == [(rank, Met(NAME, together=True)) for rank in (0, 1)]
    stand(streams, 0, PAUSED)
    assert stand(streams, 1, FINISHED) == [(0, Met(NAME, together=False))]


def test_messages_of_an_earlier_run_are_ignored():
    streams = Streams(range(2))
    offer(streams, 0, 1, quorum=1, run=1)
    assert offer(streams, 1, 9, quorum=1, run=0) == []


def test_a_rank_that_never_finishes_is_named():
    streams = Streams(range(2))
    stand(streams, 0, FINISHED)
    with pytest.raises(PeerTimeoutError, match="rank 0 has waited 9 s for rank 1"):
        streams.handle(0, Standing(NAME, 0, FINISHED, 0, 9.0, 8.0))


@settings(derandomize=True, max_examples=50)
@given(st.integers(1, 50), st.integers(1, 20), st.integers(0, 9), st.integers(0, 99))
def test_each_fragment_leaves_once_in_a_period_and_evenly_spaced(steps, fragments, first_round, first_clock):
    schedule = Schedule(steps, fragments, 0, first_round, first_clock)
    rounds = range(first_round, first_round + fragments)
    assert sorted(map(schedule.fragment, rounds)) == list(range(fragments))
    assert schedule.leaves_at(rounds[-1]) == first_clock + steps
    for round in rounds:
        assert schedule.leaves_at(round + fragments) == schedule.leaves_at(round) + steps
        assert 0 <= schedule.leaves_at(round) - schedule.leaves_at(round - 1) - steps // fragments <= 1


@settings(derandomize=True, max_examples=50)
@given(st.lists(st.integers(1, 1000), min_size=1, max_size=30), st.integers(1, 10))
def test_fragments_hold_every_tensor_once_and_differ_by_at_most_one(sizes, count):
    fragments = cut(sizes, count)
    loads = [sum(sizes[tensor] for tensor in fragment) for fragment in fragments]
    assert sorted(tensor for fragment in fragments for tensor in fragment) == list(range(len(sizes)))
    assert min(loads) > 0 and max(loads) - min(loads) <= max(sizes)
