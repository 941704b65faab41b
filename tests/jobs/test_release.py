"""What version 0.1.0 promised still holds. Its code wrote released/, with stored_files.py and public_names.py."""

import inspect
import json
import re
from pathlib import Path

import torch
from processes import BIN, psrt_run, run, script
from public_names import public_names

RELEASED = Path(__file__).with_name("released")


def test_its_states_and_its_plan_resume_exactly():
    done = psrt_run(script("stored_files.py", "resume", RELEASED), BYTEPS_MIN_COMPRESS_BYTES=0)
    errors = json.loads(re.search("errors (.*)", done.stdout)[1])
    # The ranks' residuals have the same mean as they had, and round differently from the second step on.
    first, second = errors.pop("powersgd")
    assert first == 0 and second < 1e-7
    assert len(errors) == 15 and not any(map(any, errors.values())), errors


def test_its_profile_is_planned_for():
    output = run([BIN / "psrt", "plan", RELEASED / "profile.json", "--machines", "4", "--bandwidth", "100mbit"]).stdout
    assert "4 machines of 1 rank, 2 colocated" in output and re.search(r"dense +3.8 ms", output)


def test_its_trace_is_merged(tmp_path):
    output = run([BIN / "psrt", "trace", RELEASED / "trace", "--output", tmp_path / "merged.json"]).stdout
    assert "Steps 1 to 1: 5.5 ms each, with 1.31 kB pushed in all" in output
    assert any(event["name"] == "wait" for event in json.loads((tmp_path / "merged.json").read_text())["traceEvents"])


def test_its_names_and_signatures_remain():
    """A signature may only grow at its end, by parameters with defaults."""
    present = public_names()
    for name, parameters in json.loads((RELEASED / "names.json").read_text()).items():
        assert name in present
        if name.endswith("SyncBatchNorm") and "bias" not in inspect.signature(torch.nn.SyncBatchNorm).parameters:
            parameters.remove("KEYWORD_ONLY bias=True")  # its constructor is torch's
        if parameters is not None:
            assert present[name][: len(parameters)] == parameters, name
            assert all("=" in added or added.startswith("VAR_") for added in present[name][len(parameters) :]), name
