"""Which fragment travels in which round, and when."""

from hypothesis import given, settings
from hypothesis import strategies as st

from psrt.sync.schedule import Schedule, cut


def test_fragments_take_turns_from_the_round_and_clock_of_a_switch():
    schedule = Schedule(steps=8, fragments=3, delay=2, first_round=5, first_clock=100)
    found = [(schedule.fragment(n), schedule.leaves_at(n), schedule.lands_at(n)) for n in range(5, 9)]
    assert found == [(0, 103, 105), (1, 106, 108), (2, 108, 110), (0, 111, 113)]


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


def test_empty_tensors_are_spread_and_a_model_without_tensors_has_one_fragment():
    assert cut([0, 0, 0], 5) == [[0], [1], [2]]
    assert cut([], 3) == [[]]
