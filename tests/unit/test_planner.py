import dataclasses
import math

import numpy as np
import pytest

from benchmarks.planner import brute_force_cost, random_planner
from psrt import SetupError
from psrt.planner import speeds
from psrt.planner.costs import PAYLOAD_SHARE, Costs
from psrt.planner.goal import STEPS_PER_ERROR, Goal, parse_goal
from psrt.planner.planner import Planner
from psrt.planner.profile import Cluster, CodecFacts, Gradient, Hardware, Profile, Speed
from psrt.planner.timeline import Timeline, step_seconds

MEGABYTE = 256, 1024  # in fp32


def layers(count=12, rows=4096, gap=0.002):
    weights = [Gradient(f"{i}.weight", (rows, 1024), 0.02 + i * gap) for i in range(count)]
    return (*weights, *(Gradient(f"{i}.bias", (1 << 16,), 0.02 + i * gap) for i in range(count)))


def best_of_one_codec(planner):
    errors = {spec: planner.uniform_costs(spec).error.sum() for spec in ("none", *planner.goal.codecs)}
    return min(planner.uniform_seconds(spec) * (1 + STEPS_PER_ERROR * error) for spec, error in errors.items())


def latest_first_queue(arrivals, work):
    """Event by event: when a queue that always serves its latest arrival runs empty."""
    now, waiting = 0.0, []
    for arrival, seconds in [*zip(arrivals, work, strict=True), (math.inf, 0)]:
        while waiting and now < arrival:
            served = min(waiting[-1], arrival - now)
            now, waiting[-1] = now + served, waiting[-1] - served
            if waiting[-1] < 1e-12:
                waiting.pop()
        if arrival < math.inf:
            now = max(now, arrival)
            waiting.append(seconds)
    return now


@pytest.mark.parametrize("seed", range(10))
def test_the_closed_form_is_what_queues_do(seed):
    random = np.random.default_rng(seed)
    ready, queued, stall = np.cumsum(random.random(9)), random.random((9, 3)) * seed / 3, random.random(9) / 4
    arrivals = [ready[i] + sum(stall[:i]) for i in range(9)]
    expected = max(latest_first_queue(arrivals, work) for work in queued.T)
    assert step_seconds(ready, Costs(queued, stall, np.zeros(9), np.zeros(9))) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(6))
def test_every_single_change_is_priced_as_the_whole_plan_would_be(seed):
    planner = random_planner(seed)
    choices = np.random.default_rng(seed).integers(len(planner.options), size=len(planner.ready))
    for (tensor, option), seconds in np.ndenumerate(planner.timeline.neighbours(choices)):
        changed = choices.copy()
        changed[tensor] = option
        assert seconds == pytest.approx(planner.timeline.seconds(changed))


@pytest.mark.parametrize("colocated, spare, models", [(4, 0, 1.5), (0, 4, 1), (4, 2, 1.2), (1, 0, 3), (0, 1, 4)])
def test_a_slow_link_carries_what_the_placement_gives_it(colocated, spare, models):
    cluster = Cluster(4, 1, colocated + spare, spare, bandwidth=1e6, latency=0)
    planner = Planner(Profile((Gradient("w", MEGABYTE, 0),), cluster), Goal())
    assert planner.uniform_seconds("none") == pytest.approx(models * 2**23 / 1e6 / PAYLOAD_SHARE, rel=1e-3)


@pytest.mark.parametrize("seed", range(16))
def test_the_search_comes_within_two_percent_of_brute_force(seed):
    planner = random_planner(seed)
    choices, best = planner.choose(), brute_force_cost(planner)
    assert best * (1 - 1e-6) <= planner.cost(choices) <= 1.02 * best
    assert planner.timeline.error(choices) <= planner.goal.error * (1 + 1e-6)


@pytest.mark.parametrize("gigabits", [1, 10, 25, 100])
@pytest.mark.parametrize("hardware", [Hardware(), Hardware("cpu", 8, 8)])
def test_a_plan_lies_between_free_compression_and_any_one_codec(gigabits, hardware):
    planner = Planner(Profile(layers(), Cluster(bandwidth=gigabits * 1e9), hardware), Goal())
    plan = planner.plan()
    exact = set(plan.codecs.values()) == {"none"}
    assert planner.free_seconds() <= plan.predicted_seconds
    assert planner.cost(planner.choose()) <= best_of_one_codec(planner) * (1.03 if exact else 1 + 1e-9)
    assert {codec for name, codec in plan.codecs.items() if "bias" in name} == {"none"}


def test_a_faster_link_gets_a_milder_plan_and_at_last_none():
    errors = []
    for gigabits in (1, 10, 40, 4000):
        planner = Planner(Profile(layers(gap=0.005), Cluster(bandwidth=gigabits * 1e9)), Goal())
        errors.append(planner.timeline.error(planner.choose()))
    assert errors[0] > errors[1] > errors[2] > errors[3] == 0


def test_a_tensor_that_backward_hides_stays_exact():
    tensors = Gradient("early", (4096, 1024), 0.0), Gradient("last", (16384, 1024), 0.1)
    codecs = Planner(Profile(tensors, Cluster(bandwidth=10e9)), Goal()).plan().codecs
    assert codecs["early"] == "none" != codecs["last"]


def planned_for(gigabits, least_bits, tensors=None, machines=8):
    cluster = Cluster(machines, servers=machines, bandwidth=gigabits * 1e9)
    return Planner(Profile(tensors or layers(gap=0.01), cluster, least_bits=least_bits), Goal())


@pytest.mark.parametrize(("least_bits", "spec"), [(1, "rotate:bits=1"), (2, "rotate"), (4, "rotate:bits=4")])
def test_a_very_slow_link_gets_the_fewest_bits_that_the_optimizer_bears(least_bits, spec):
    assert set(planned_for(0.01, least_bits).plan().codecs.values()) == {"none", spec}


def test_a_slightly_shorter_step_is_not_worth_more_steps():
    tensors = (Gradient("w", (4096, 1024), 0.1),)
    planner = planned_for(1, 1, tensors)
    assert planner.fastest_seconds() < 0.95 * planner.plan().predicted_seconds
    assert planner.plan().codecs["w"] == "rotate"


def test_the_tensor_whose_ranks_agree_gets_the_fewer_bits_up():
    tensors = Gradient("agrees", (4096, 1024), 0.2, agreement=1), Gradient("differs", (4096, 1024), 0.2)
    assert planned_for(0.6, 1, tensors).plan().codecs == {
        "agrees": "rotate:bits=1,downlink=rotate",
        "differs": "rotate",
    }


def test_two_machines_have_only_the_error_of_the_way_up():
    costs = planned_for(1, 1, (Gradient("w", MEGABYTE, 0),), machines=2).uniform_costs("rotate:bits=1")
    assert costs.error == pytest.approx([0.571], rel=0.01)


def test_a_tighter_error_budget_costs_time():
    profile = Profile(layers(), Cluster(bandwidth=1e9))
    steps = [Planner(profile, Goal(error=error)).plan().predicted_seconds for error in (0, 1e-4, 0.02, 1)]
    assert steps == sorted(set(steps), reverse=True)


@pytest.mark.parametrize("cpu, gpu, spec", [(1e8, 1e11, "rotate"), (1e11, 1e8, "rotate:device=cpu")])
def test_the_faster_device_encodes(cpu, gpu, spec):
    codecs = {"rotate": CodecFacts(0.1, Speed(cpu, cpu), Speed(gpu, gpu))}
    profile = Profile(layers(1), Cluster(bandwidth=1e8), Hardware(server_threads=64), codecs)
    assert Planner(profile, Goal(("rotate",))).plan().codecs["0.weight"] == spec


@pytest.mark.parametrize("gigabits", [10, 25, 50])
def test_a_large_model_on_two_machines_of_eight_gpus_is_planned_on_the_gpu(gigabits):
    shapes = [shape for n in (4, 4, 1, 3) * 24 for shape in ((2048 * n,), (2048 * n, 2048))] + [(50257, 2048)]
    done = np.cumsum([math.prod(shape) for shape in shapes])
    tensors = tuple(Gradient(str(i), shape, 0.2 + 0.4 * done[i] / done[-1]) for i, shape in enumerate(shapes))
    plan = Planner(Profile(tensors, Cluster(2, 8, 2, bandwidth=gigabits * 1e9)), Goal()).plan()
    assert done[-1] > 1.3e9 and plan.predicted_seconds < plan.dense_seconds / 1.5
    assert not any("cpu" in spec for spec in plan.codecs.values())


def test_compressing_before_the_reduction_is_modelled_but_never_stored():
    profile = Profile(layers(), Cluster(), Hardware(local_rate=1e9))
    wider = Planner(profile, Goal(), before_reduction=True)
    assert wider.timeline.seconds(wider.choose()) < Planner(profile, Goal()).plan().predicted_seconds / 2
    with pytest.raises(ValueError, match="only after the reduction"):
        wider.plan()


@pytest.mark.parametrize("codec", ["topk", "powersgd", "thc"])
def test_a_named_codec_is_the_only_one(codec):
    plan = Planner(Profile(layers(3), Cluster(bandwidth=1e8)), parse_goal(f"auto:codec={codec}")).plan()
    assert set(plan.codecs.values()) == {"none", codec}


@pytest.mark.parametrize("spec", [spec for spec in speeds.ASSUMED if spec != "none"])
def test_the_stated_errors_are_the_codecs_own(spec, monkeypatch):
    stated = speeds.ASSUMED[spec]
    monkeypatch.setattr(speeds, "ASSUMED", {})
    assert speeds.measure(spec).error == pytest.approx(stated.error, rel=0.1)


@pytest.mark.parametrize(
    "text, changes",
    [
        (" AUTO ", {}),
        ("auto: Slack = 5% , error=0.02,", {"slack": 0.05, "error": 0.02}),
        ("auto:codec=topk", {"codecs": ("topk",)}),
        ("auto:codec=topk,ratio=0.001,slack=0", {"codecs": ("topk:ratio=0.001",), "slack": 0}),
        ("auto:codec=topk:ratio=0.1%", {"codecs": ("topk:ratio=0.001",)}),
        ("auto:codec=rotate", {"codecs": ("rotate:bits=4", "rotate:bits=3", "rotate")}),
        ("auto:codec=rotate:bits=2", {"codecs": ("rotate",)}),
    ],
)
def test_goals_are_read(text, changes):
    assert parse_goal(text) == dataclasses.replace(Goal(), **changes)


@pytest.mark.parametrize(
    "text, message",
    [
        ("auto:bits=2", "no setting 'bits'"),
        ("auto:error=-1", "error is '-1'"),
        ("auto:slack=nan", "slack is 'nan'"),
        ("auto:codec=", "needs a value"),
        ("auto:codec=topq", "unknown codec 'topq'"),
        ("auto:codec=topk,momentum=0.9", "momentum"),
        ("auto:error=1,error=2", "given twice"),
    ],
)
def test_a_mistaken_goal_is_named(text, message):
    with pytest.raises(SetupError, match=message):
        parse_goal(text)


def test_the_search_looks_at_no_more_plans_for_thousands_of_tensors(monkeypatch):
    def planned(count):
        tensors = tuple(Gradient(f"{i}", (64 + i % 7 * 32, 256), 0.1 * (i + 1) / count) for i in range(count))
        planner, priced = Planner(Profile(tensors, Cluster(bandwidth=count * 3e6)), Goal()), []
        with monkeypatch.context() as patch:
            patch.setattr(Timeline, "neighbours", lambda t, c: priced.append(len(c)) or neighbours(t, c))
            choices = planner.choose()
        assert planner.cost(choices) < 1.01 * best_of_one_codec(planner)
        return sum(priced)

    neighbours = Timeline.neighbours
    assert planned(6000) < 2 * planned(1000)
