"""Plans and profiles as files, and `psrt plan`."""

import argparse
import json
import re
import sys

import pytest
from processes import run

from psrt import SetupError
from psrt.launch.cli import main
from psrt.launch.commands.plan import bits_per_second
from psrt.planner.plan import Plan, PlannedTensor, load_plan
from psrt.planner.profile import Cluster, Gradient, Hardware, Profile, load_profile

PLAN = Plan((PlannedTensor("head.weight", 20000, "rotate"), PlannedTensor("größe [0]", 3, "none")))
TENSORS = tuple(Gradient(f"layer{i}.weight", (8192, 1024), 0.02 + 0.004 * i) for i in range(5))


@pytest.fixture
def profile(tmp_path):
    Profile(TENSORS, Cluster(2, 1, 2), Hardware(cores=4, training_cores=1)).save(tmp_path / "profile.json")
    return str(tmp_path / "profile.json")


def test_version_1_stays_readable(tmp_path):
    (tmp_path / "plan").write_text(
        '{"format": "psrt-plan", "version": 1, "tensors": [{"name": "w", "elements": 9.0, "codec": "Rotate: bits=2"}]}'
    )
    (tmp_path / "profile").write_text(
        '{"format": "psrt-profile", "version": 1, "tensors": [{"name": "w", "shape": [3, 3], "ready": 1}]}'
    )
    assert load_plan(str(tmp_path / "plan")) == Plan((PlannedTensor("w", 9, "rotate"),))
    assert load_profile(str(tmp_path / "profile")) == Profile((Gradient("w", (3, 3), 1.0),))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_survives_an_editor(tmp_path, encoding):
    path = tmp_path / "new folder" / "plan.json"
    PLAN.save(path)
    path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert load_plan(str(path)) == PLAN


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"version": 1', '"version": 2', "version 2"),
        ("psrt-plan", "psrt-profile", "holds a profile, not a plan"),
        ('"rotate"', '"rotat"', r"head\.weight.*unknown codec 'rotat'"),
        ("20000", "-1", r"head\.weight.*elements is -1"),
        ('"rotate"', '""', "codec is empty"),
        ("20000", "NaN", "elements is NaN"),
        ('"codec": "rotate"', '"codek": "rotate"', "did you mean 'codec'"),
        (', "codec": "rotate"', "", "'codec' is missing"),
        ('"codec": "rotate"', '"codec": "rotate", "codec": "none"', "given twice"),
        (r"gr\u00f6\u00dfe [0]", "head.weight", "'head.weight' is listed 2 times"),
        ("\n}", "", "not valid JSON.*line"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_place(tmp_path, old, new, message):
    PLAN.save(path := tmp_path / "plan.json")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SetupError, match=message):
        load_plan(str(path))


@pytest.mark.parametrize(
    "model, message",
    [
        ({"größe [0]": 3}, "no tensor 'head.weight'"),
        ({"head.weight": 20000, "größe [0]": 3, "extra": 1}, "lacks the tensor 'extra'"),
        ({"head.weight": 10000, "größe [0]": 3}, "'head.weight' has 10000 elements in the model and 20000"),
    ],
)
def test_a_plan_for_another_model_names_the_tensor(model, message):
    PLAN.check_fits({"head.weight": 20000}, {"größe [0]": 3, "frozen": 5}, "plan.json")
    with pytest.raises(SetupError, match=message):
        PLAN.check_fits(model, {}, "plan.json")


def test_rates_as_people_write_them():
    for text in ("25gbit", "25 Gbit/s", "25Gbps", "25G", "25GbE", "25000mbit", "25e9", "3.125GB/s", " 25 Gb/s"):
        assert bits_per_second(text) == 25e9
    for text in ("25", "fast", "0gbit", "-1gbit", "25gib"):
        with pytest.raises(argparse.ArgumentTypeError):
            bits_per_second(text)


def test_what_if(profile, tmp_path, capsys):
    cluster = ["--machines", "4", "--gpus", "2", "--servers", "5", "--bandwidth", "1gbit"]
    assert main(["plan", profile, *cluster, "--output", str(tmp_path / "plan.json")]) == 0
    report = capsys.readouterr().out
    assert "4 machines of 2 ranks, 4 colocated and 1 spare servers, 1 Gbit/s" in report
    steps = [float(ms) for ms in re.findall(r"([\d.]+) ms +[\d.]+x$", report, re.MULTILINE)]
    dense, fp16, everything, planned, free = steps
    assert dense > 1.9 * fp16 > 10 * everything and everything >= planned >= free
    assert re.search(r"link +\|[ .+]*#{60}", report) and "worth adding with a plan: 3," in report
    assert load_plan(str(tmp_path / "plan.json")).predicted_seconds == pytest.approx(planned / 1000, abs=1e-3)

    Profile((*TENSORS, Gradient("late.bias", (8,), 0.3))).save(profile)
    assert main(["plan", profile]) == 0
    report = capsys.readouterr().out
    assert "Plan: no compression" in report and "worth adding with a plan: none" in report


def test_a_table_of_models(tmp_path, capsys):
    rows = [["fc.bias", 1 << 20, 0], ["fc.weight", 1 << 24, 2000]]
    (path := tmp_path / "table.json").write_text(json.dumps({"models": {"small": rows, "other": rows}}))
    assert main(["plan", str(path)]) == 1
    assert "small, other: choose one with --model" in capsys.readouterr().err
    assert main(["plan", str(path), "--model", "Small", "--bandwidth", "1g", "--all"]) == 0
    assert re.search(r"fc\.bias +1,048,576 +none\n +fc\.weight +16,777,216 +rotate", capsys.readouterr().out)


def test_planning_needs_no_torch(profile):
    program = "import sys; sys.modules['torch'] = None; from psrt.launch.cli import main; sys.exit(main())"
    assert "this plan" in run([sys.executable, "-c", program, "plan", profile]).stdout
