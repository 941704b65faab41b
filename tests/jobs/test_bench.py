"""The measuring commands run, and say what they measured."""

import re
from pathlib import Path

import pytest
from processes import BIN, psrt_run, run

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
