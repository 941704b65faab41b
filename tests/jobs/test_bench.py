"""The measuring commands run, and say what they measured."""

import re
from pathlib import Path

import pytest
from processes import BIN, psrt_run, run

from psrt.bench.devices import Gpus, deal_out

ROOT = Path(__file__).parents[2]


def test_bench_outside_a_job_says_how_to_start_it():
    done = run([BIN / "psrt", "bench"], check=False)
    assert done.returncode == 1 and "psrt run -- psrt bench" in done.stderr


@pytest.mark.slow
def test_bench_compares_codecs_with_gloo():
    output = psrt_run([BIN / "psrt", "bench", "--mib", "1", "--repeats", "1"], GLOO_SOCKET_IFNAME="lo").stdout
    sent = {
        name: float(n) * {"k": 1e3, "M": 1e6}[unit] for name, n, unit in re.findall(r"psrt (\w+) .* (\S+) (.)B", output)
    }
    assert "gloo" in output and sent["none"] > 10 * sent["rotate"] > 0


@pytest.mark.slow
def test_bench_does_not_name_a_codec_that_it_could_not_apply():
    output = psrt_run([BIN / "psrt", "bench", "--mib", "0.01MiB", "--repeats", "1", "--no-peer", "rotate"]).stdout
    assert "stay exact" in output and "psrt none" in output and "rotate" not in output


def test_a_command_whose_reader_has_gone_ends_quietly():
    assert run(["sh", "-c", '"$0" codecs | true', BIN / "psrt"]).stderr == ""


def test_ranks_that_see_the_same_gpus_take_different_ones():
    def dealt(*seen):
        return [deal_out(seen, rank) for rank in range(len(seen))]

    assert dealt(*[Gpus("a", "", 8)] * 2) == [(0, "nccl"), (1, "nccl")]
    assert dealt(*[Gpus("a", "", 1)] * 2) == [(0, "gloo"), (0, "gloo")]
    assert dealt(Gpus("a", "0", 1), Gpus("a", "1", 1), Gpus("b", "0", 1)) == [(0, "nccl")] * 3
    assert dealt(Gpus("a", "", 8), Gpus("b", "", 0)) == [(None, "gloo")] * 2
