"""A pace as users type it gives the clean result, or an error that names the cause."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psrt import SetupError
from psrt.planner.plan import Plan, PlannedPace
from psrt.planner.setting import AutoPace, check_pace, check_pace_of_model, read_pace
from psrt.sync.policy import Async, FirstK, LocalSteps

STREAMED = LocalSteps(4, fragments=2, delay=1)
CLEAN = {
    **dict.fromkeys(["", " ", "lockstep", "Lockstep", "None", '""'], None),
    **dict.fromkeys(
        ["4", " 4 ", "4,", "4, ", "04", "+4", "'4'", "4\r\n", "steps=4", "LocalSteps(4)", "4,quorum=None"],
        LocalSteps(4),
    ),
    **dict.fromkeys(
        [
            "4,fragments=2,delay=1",
            "4, fragments=2, delay=1",
            "4 , fragments = 2 ,\tdelay = 1",
            "4,\N{NO-BREAK SPACE}fragments=2,delay=1",
            "4,Fragments=2,DELAY=1",
            "4,fragments=2,delay=1,",
            '"4,fragments=2,delay=1"',
            "delay=1,steps=4,fragments=2",
            "LocalSteps(4, fragments=2, delay=1)",
            "LocalSteps(\n    steps=4,\n    fragments=2,\n    delay=1,\n)",
        ],
        STREAMED,
    ),
    **dict.fromkeys(["4,lr=0.7,momentum=.9", "4,lr=7e-1,momentum=0.90"], LocalSteps(4, lr=0.7, momentum=0.9)),
    "1_000": LocalSteps(1000),
}
MISTAKES = {
    "0": "steps is 0, but must be a whole number from 1",
    "-4": "steps is -4, but must be a whole number from 1",
    "4.5": "steps is 4.5, but must be a whole number",
    "4s": "steps is '4s'",
    "4 8": "steps is '4 8'",
    "4,fragments=1 2": "fragments is '1 2'",
    "4,fragments=0": "fragments is 0, but must be a whole number from 1",
    "4,fragments=two": "fragments is 'two'",
    "4,fragments=": "fragments is ''",
    "4,delay=-1": "delay is -1, but must be a whole number from 0",
    "4,delay=5": "delay is 5, but must be at most its 4 steps",
    "4,lr=-0.5": "lr is -0.5, but must be a number from 0",
    "4,lr=nan": "lr is nan",
    "4,lr=inf": "lr is inf",
    "4,momentum=1": "momentum is 1, but must be a number from 0 and below 1",
    "4,fragment=2": "'fragment' is none of steps, lr, momentum, fragments, delay, quorum, grace",
    "period=4": "'period' is none of steps,",
    "4,delay=1,delay=2": "it gives delay twice",
    "4,steps=8": "it gives steps twice",
    "fragments=2": "it gives no period",
    "4,fragments": "'fragments' is not written as name=value",
    "4,fragments:2": "'fragments:2' is not written as name=value",
    "4,2,1": "'2' is not written as name=value",
    "1,000": "'000' is not written as name=value",
    "4,lr=0,7": "'7' is not written as name=value",
    "4,,delay=1": "'' is not written as name=value",
    "4;fragments=2": "'4;fragments' is none of",
    "4 fragments=2": "'4 fragments' is none of",
    "4,quorum=2": "use LocalSteps without a quorum",
    **dict.fromkeys(["fast", "four", "atuo", "auto,delay=1", ",", "FirstK(3)", "LocalSteps()"], "must be auto, a plan"),
}


@pytest.mark.parametrize("text", CLEAN)
def test_a_pace_is_read_however_it_is_spelled(text):
    check_pace(text)
    assert read_pace(text) == CLEAN[text]


@pytest.mark.parametrize("text", ["auto", "AUTO", " Auto\n", "'auto'", "auto,"])
def test_auto_is_read_however_it_is_spelled(text):
    assert isinstance(read_pace(text), AutoPace)


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named(text):
    with pytest.raises(SetupError, match=re.escape(MISTAKES[text])) as caught:
        check_pace(text, "--pace")
    assert "quorum=" in text or re.match(rf"--pace(=| is ){re.escape(repr(text))}", str(caught.value))


@settings(max_examples=50)
@given(st.integers(1, 10**6), st.integers(1, 99), st.floats(0, 9), st.floats(0, 1, exclude_max=True), st.data())
def test_a_pace_is_read_back_from_how_it_prints(steps, fragments, lr, momentum, data):
    pace = LocalSteps(steps, lr=lr, momentum=momentum, fragments=fragments, delay=data.draw(st.integers(0, steps)))
    assert read_pace(str(pace)) == pace


@pytest.mark.parametrize("pace", [None, STREAMED, FirstK(2), Async()], ids=repr)
def test_a_pace_from_python_is_kept(pace):
    assert read_pace(pace) is pace


@pytest.mark.parametrize("pace", [Async, 4, True, b"auto"], ids=repr)
def test_anything_else_from_python_is_refused_with_the_choices(pace):
    with pytest.raises(TypeError, match=rf"pace must be LocalSteps\(steps\), .* but it is {re.escape(repr(pace))}"):
        read_pace(pace)


@pytest.mark.parametrize("pace", [FirstK(2), Async(), LocalSteps(4, quorum=2)], ids=repr)
def test_a_model_refuses_paces_whose_ranks_take_different_numbers_of_steps(pace):
    with pytest.raises(SetupError, match="all ranks take the same number of steps"):
        check_pace_of_model(pace)


@pytest.mark.parametrize("kind", [str, Path])
def test_a_missing_plan_is_left_for_the_workers_to_name(kind, tmp_path):
    check_pace(str(path := tmp_path / "My Plan.JSON"))
    with pytest.raises(SetupError, match=re.escape(str(path))):
        read_pace(kind(path))


def test_a_plan_must_hold_a_pace(tmp_path):
    (plan := Plan((), pace=PlannedPace(8, 2, 1))).save(path := tmp_path / "plan.json")
    assert read_pace(f" {path} ") == plan
    Plan(()).save(path)
    with pytest.raises(SetupError, match="holds no pace"):
        check_pace(str(path))
