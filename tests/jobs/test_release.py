"""What version 0.1.0 promised still holds. Its code wrote released/, with stored_files.py and public_names.py.

Commit b790171 wrote released/b790171, with stored_checks.py.
"""

import functools
import inspect
import json
import re
from pathlib import Path

import pytest
import torch
from processes import BIN, psrt_run, run, script
from public_names import public_names
from verdicts import Verdicts, checks_in, shared_job

RELEASED = Path(__file__).with_name("released")
SHAPES = {"check_psrt_models": "exec", "check_dcp_of_hsdp": "2 x 2"}


def test_its_states_and_its_plan_resume_exactly():
    done = psrt_run(script("stored_files.py", "resume", RELEASED), BYTEPS_MIN_COMPRESS_BYTES=0)
    errors = json.loads(re.search("errors (.*)", done.stdout)[1])
    # The ranks' residuals have the same mean as they had, and round differently from the second step on.
    first, second = errors.pop("powersgd")
    assert first == 0 and second < 1e-7
    assert len(errors) == 15 and not any(map(any, errors.values())), errors


@pytest.fixture(scope="module")
def jobs(request):
    def start(shape, folder):
        command, local_size = script("stored_checks.py", folder), 2 if shape == "2 x 2" else 1
        if shape == "exec":
            command[:1] = BIN / "psrt", "exec", "--compression=topk:ratio=0.1"
        done = psrt_run(command, local_size=local_size, check=False, BYTEPS_MIN_COMPRESS_BYTES=0, PSRT_TIMEOUT=60)
        return Verdicts(folder, 2 * local_size, done.stdout + done.stderr, done.returncode)

    shapes = "2 x 1", *SHAPES.values()
    return {shape: shared_job(request, functools.partial(start, shape), shape=shape) for shape in shapes}


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "check"), [(SHAPES.get(c, "2 x 1"), c) for c in checks_in("stored_checks.py")])
def test_what_b790171_stored_resumes(jobs, shape, check):
    jobs[shape].assert_passed(check)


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
        if name.endswith("LocalSteps"):  # CHANGELOG.md has the upgrade step
            parameters[1:3] = "KEYWORD_ONLY lr=1.0", "KEYWORD_ONLY momentum=0.0"
        if parameters and parameters[-1].startswith("VAR_KEYWORD"):  # nothing can follow that
            assert present[name].pop() == parameters.pop(), name
        if parameters is not None:
            assert present[name][: len(parameters)] == parameters, name
            assert all("=" in added or added.startswith("VAR_") for added in present[name][len(parameters) :]), name
