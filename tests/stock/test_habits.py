"""The same scripts on stock Gloo and under psrt exec, which must end alike."""

import functools
from pathlib import Path

import pytest
import torch
from agents import ending, through, torchrun
from habits import CASES, RESUMING

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
ONE_STEP = "one_step-ddp"


class Job:
    def __init__(self, folder, compression, names):
        self._folder, command = folder, [*through(compression), HERE / "habits.py", folder, *names]
        variables = {"PSRT_REPLICA_CHECK": "error", "RESUME_TOLERANCE": 0 if compression else 1e-6}
        with torchrun(folder, [command] * 2, ranks_on_each=2, **variables) as roles:
            self.codes, self.output = ending(roles, 280)

    def movement(self, name):
        paths = [self._folder / f"{name}.{rank}" for rank in range(4)]
        assert all(path.exists() for path in paths), self.output[-6000:]
        outcomes = list(map(torch.load, paths))
        assert not any(isinstance(outcome, str) for outcome in outcomes), max(map(str, outcomes), key=len)
        assert all(torch.equal(outcome, outcomes[0]) for outcome in outcomes), "the replicas differ"
        return outcomes[0]

    def files(self, name):
        return sorted(path.relative_to(self._folder) for path in (self._folder / name).rglob("*"))

    def log(self, name):
        return self.output.partition(f"case {name}\n")[2].partition("\ncase ")[0]


@pytest.fixture(scope="module")
def job(request, tmp_path_factory):
    """Runs only the cases that were selected."""
    chosen = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}

    @functools.cache
    def run(compression):
        names = [name for name in (RESUMING if compression == "topk" else CASES) if name in {*chosen, ONE_STEP}]
        return Job(tmp_path_factory.mktemp(compression or "stock"), compression, names)

    return run


def error_of(job, name):
    exact = job(None).movement(name)
    return float((job("rotate").movement(name) - exact).norm() / exact.norm())


@pytest.mark.parametrize("name", CASES)
def test_exact_gradients_give_stocks_weights_and_files(job, name):
    torch.testing.assert_close(job("none").movement(name), job(None).movement(name), rtol=0, atol=1e-6)
    assert job("none").files(name) == job(None).files(name)
    assert ": attached to" in job("none").log(name)


@pytest.mark.parametrize("name", CASES)
def test_rotate_errs_no_more_than_in_a_single_step(job, name):
    error, of_codec = error_of(job, name), error_of(job, ONE_STEP)
    assert 0.2 < of_codec < 0.7
    assert of_codec / 10 < error < 1.1 * of_codec
    assert job("rotate").files(name) == job(None).files(name)


@pytest.mark.parametrize("name", RESUMING)
def test_a_codec_with_residuals_resumes_bit_for_bit(job, name):
    """The habit compares the two runs itself."""
    assert not torch.allclose(job("topk").movement(name), job(None).movement(name), atol=1e-4)
    assert "is unused" not in job("topk").log(name)


def test_every_job_exits_as_stock_does(job):
    assert [job(compression).codes for compression in (None, "none", "rotate")] == [[0, 0]] * 3
    assert "psrt: error" not in job("none").output + job("rotate").output


def test_the_scripts_never_mention_psrt():
    assert not any("psrt" in (HERE / name).read_text() for name in ("habits.py", "wrappings.py"))
