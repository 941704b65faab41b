"""Stock trainers under `psrt exec --pace auto`, on two hosts with a slow link between them."""

import json
import re
from pathlib import Path

import pytest
import torch
from agents import ending, torchrun

from benchmarks import network

pytestmark = [
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not network.available(), reason="needs root and iproute2"),
]


@pytest.mark.parametrize(("kind", "ranks_on_each"), [("trainer", 1), ("lightning", 1), ("hsdp", 2)])
def test_ranks_evaluate_alike_and_resume_where_they_saved(tmp_path, kind, ranks_on_each):
    def train(*arguments):
        command = ["-m", "psrt", "exec", "--pace=auto", Path(__file__).parent / "trainers/resumable.py", *arguments]
        with torchrun(tmp_path, [command] * 2, ranks_on_each, hosts, HF_HUB_OFFLINE=1) as roles:
            codes, output = ending(roles, 400)
        assert codes == [0, 0] and re.search(r"auto chose LocalSteps", output), output
        ranks = range(2 * ranks_on_each)
        losses, *others = (json.loads((tmp_path / f"losses.{rank}").read_text()) for rank in ranks)
        assert all(other == losses for other in others)
        weights, *others = (torch.load(tmp_path / f"weights.{rank}") for rank in ranks)
        assert all(torch.equal(other, weights) for other in others)
        assert kind == "hsdp" or "came after its last round" not in output
        print(losses, output)
        return losses

    with network.shaped_hosts(2, 10e6) as hosts:
        whole, resumed = train(kind), train(kind, "resume")
    assert whole["120"] < whole["60"] < whole["0"]
    assert resumed["120"] < resumed["60"] == whole["60"]
