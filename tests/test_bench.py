"""The measuring commands run, and say what they measured."""

import re
from pathlib import Path

import pytest
from processes import BIN, psrt_run, run

ROOT = Path(__file__).parents[1]


def test_bench_outside_a_job_says_how_to_start_it():
    done = run([BIN / "psrt", "bench"], check=False)
    assert done.returncode == 1 and "psrt run -- psrt bench" in done.stderr


@pytest.mark.slow
def test_bench_compares_codecs_with_gloo():
    output = psrt_run([BIN / "psrt", "bench", "--mib", "1", "--repeats", "1"], GLOO_SOCKET_IFNAME="lo").stdout
    sent = dict(re.findall(r"psrt (\w+) .* (\S+) MB", output))
    assert "gloo" in output and float(sent["none"]) > 10 * float(sent["rotate"]) > 0
