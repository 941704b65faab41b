"""When "auto" measures the job again. Times are made up, and exact in binary."""

import random
import statistics

import pytest

from psrt.sync.tuner import Tuner


def surveyed(cost=1.0, **outcome):
    tuner = Tuner()
    tuner.on_survey(cost, 0.0, **{"was_useful": True} | outcome)
    return tuner


def first_wish(tuner, steps, rounds=(), fragments=0):
    """When it first wants a survey. The last step and round repeat, and with `rounds` each step has one."""
    now = 0.0
    for index in range(10_000):
        now += (seconds := steps[min(index, len(steps) - 1)])
        if rounds:
            tuner.on_round(rounds[min(index, len(rounds) - 1)])
        tuner.on_step(seconds, now, fragments)
        if tuner.wants_survey(now):
            return now
    return None


@pytest.mark.parametrize(("cost", "when"), [(1.0, 201), (2.0, 401), (0.0, 21)])
def test_a_steady_job_trains_200_times_as_long_as_it_measures(cost, when):
    assert first_wish(surveyed(cost), [1.0]) == when


@pytest.mark.parametrize(("later", "when"), [(1.25, 5 + 12.5), (0.75, 5 + 7.5), (1.125, 5 + 174 * 1.125)])
def test_two_windows_of_slower_or_faster_steps_bring_a_survey(later, when):
    assert first_wish(surveyed(), [1.0] * 5 + [later]) == when


def test_hiccups_bring_none():
    usual, slow_window, slow_steps = [1.0] * 5, [2.0] * 5, [1.0, 1.0, 1.0, 3.0, 3.0]
    assert first_wish(surveyed(), usual + slow_window + usual + slow_window + usual + 3 * slow_steps + usual) == 201


def test_a_window_lasts_two_seconds_however_short_the_steps():
    assert first_wish(surveyed(cost=0.125), [1 / 16] * 32 + [1 / 8]) == 6


def test_steps_that_miss_the_prediction_have_drifted():
    assert first_wish(surveyed(expected_step=0.5), [1.0]) == 10


@pytest.mark.parametrize(("useless", "when"), [(0, 21), (1, 61), (2, 181), (3, 541), (4, 801), (5, 801)])
def test_each_useless_survey_triples_the_patience_until_one_is_useful(useless, when):
    tuner = Tuner()
    for was_useful in [False, True] + [False] * useless:
        tuner.on_survey(4.0, 0.0, was_useful, expected_step=0.5)
    assert first_wish(tuner, [1.0]) == when


@pytest.mark.parametrize(
    ("usual", "later", "when"),
    [(2.0, 4.0, 15), (2.0, 0.5, 15), (2.0, 3.0, 201), (0.01, 0.1, 201)],
    ids=["slower", "faster", "a little slower", "a small part of a step"],
)
def test_local_steps_drift_with_their_rounds(usual, later, when):
    assert first_wish(surveyed(), [1.0], [usual] * 5 + [later], fragments=1) == when


def test_a_window_of_local_steps_holds_a_round_of_each_fragment():
    assert first_wish(surveyed(), [1.0], [2.0] * 8 + [4.0], fragments=8) == 24


def test_the_time_of_a_step_is_the_quickest_at_first_and_then_the_median():
    tuner, found = Tuner(), []
    assert tuner.step_seconds == 0
    for seconds in (9.0, 2.0, 3.0):
        tuner.on_step(seconds, 0.0)
    tuner.on_survey(1.0, 0.0, was_useful=True)
    for seconds in (4.0, 9.0, 5.0):
        tuner.on_step(seconds, 0.0)
        found.append(tuner.step_seconds)
    assert found == [2.0, 2.0, 5.0]


def surveys_in(steps, bytes_per_step):
    """With probes of a second and 100 bytes, none of which finds anything."""
    tuner, now, sent, count = surveyed(expected_step=statistics.median(steps)), 0.0, 0, 0
    tuner.on_probes(-100, 0)
    for seconds in steps:
        now, sent = now + seconds, sent + bytes_per_step
        tuner.on_step(seconds, now)
        if tuner.wants_survey(now, sent):
            now, sent, count = now + 1, sent + 100, count + 1
            tuner.on_probes(sent - 100, sent), tuner.on_survey(1.0, now, was_useful=False)
    return count


@pytest.mark.parametrize("bytes_per_step", [2, 20])
def test_steps_of_varying_length_spend_under_a_hundredth_on_probes(bytes_per_step):
    runs = [[random.Random(seed * 1000 + i).uniform(0.1, 0.7) for i in range(1000)] for seed in range(20)]
    surveys = sum(surveys_in(steps, bytes_per_step) for steps in runs)
    assert surveys < 0.01 * sum(map(sum, runs)) and 100 * surveys < 0.01 * 20_000 * bytes_per_step


def test_varying_steps_still_show_a_link_that_has_slowed():
    steps = [random.Random(i).uniform(0.1, 0.7) for i in range(100)]
    assert sum(steps) < first_wish(surveyed(), steps + [1 + seconds for seconds in steps]) < sum(steps) + 20
