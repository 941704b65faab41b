"""Each example, against the real library."""

import re
import sys
from pathlib import Path

import pytest
from processes import psrt_run

pytestmark = pytest.mark.long
EXAMPLES = Path(__file__).parents[2] / "examples"


def assert_both_ranks_learn_alike(done, factor):
    before, after = (re.findall(rf"{when}: loss ([\d.]+)", done.stdout) for when in ("before", "after"))
    assert len(after) == 2 and after[0] == after[1], done.stdout
    assert float(after[0]) < factor * float(before[0])


@pytest.mark.parametrize(
    ("example", "arguments", "codec", "factor"),
    [
        ("ddp_style.py", [], "topk", 0.5),
        ("byteps_style.py", [], "fp16", 0.2),
        ("with_lightning.py", [], "rotate", 0.2),
        ("with_transformers.py", ["--steps", "4"], "rotate", 1.0),
    ],
)
def test_an_example_learns_with_compressed_gradients(example, arguments, codec, factor):
    done = psrt_run([sys.executable, EXAMPLES / example, *arguments], PSRT_COMPRESSION="topk")
    assert_both_ranks_learn_alike(done, factor)
    assert re.search(rf"compressing [1-9]\d* of \d+ gradients with {codec}", done.stdout + done.stderr)


def test_the_sharded_example_learns():
    done = psrt_run([sys.executable, EXAMPLES / "sharded.py", "--steps", "4"], 2, 2, local_size=2)
    assert_both_ranks_learn_alike(done, 1.0)
    assert re.search(r"compressing [1-9]\d* of \d+ gradients with rotate", done.stdout + done.stderr)
