"""What `stats().codecs` says, against figures from whole gradients. PSRT_CODEC_CHECK_STEPS is 5."""

import json
import os
import subprocess
import sys
import urllib.request

import pytest
import torch
from checks import eventually, logged, run_checks
from torch import nn

import psrt.torch as ps

ps.init()
SHAPE = 512, 1024


class Known(nn.Module):
    """Its gradients are what it is given."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.zeros(SHAPE)), nn.Parameter(torch.zeros(SHAPE))

    def forward(self, gradients):
        return (self.first * gradients[0]).sum() + (self.second * gradients[1]).sum()


def gradients_at(step, rank):
    noise = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(10 * step + rank))
    return (noise + 0.5) * torch.tensor([1.0, 3.0])[:, None, None]


def near(expected):
    return pytest.approx(float(expected), rel=0.05)


def train(model, steps):
    for step in steps:
        model.zero_grad()
        model(gradients_at(step, ps.rank())).backward()


def check_the_reported_figures_agree_with_whole_gradients():
    exact = torch.stack([gradients_at(5, rank) for rank in range(ps.size())]).mean(0)
    for index, spec in enumerate(["rotate", "bf16", "thc", "powersgd", "topk:ratio=0.1", "quant"]):
        network = model = Known()
        if index % 2:
            control = ps.DistributedOptimizer(torch.optim.SGD(network.parameters()), network.named_parameters(), spec)
        else:
            control = model = ps.DistributedDataParallel(network, compression=spec)
        train(model, range(6))
        result, reported = torch.stack([p.grad for p in network.parameters()]), ps.stats().codecs[spec]
        assert reported.tensors == 2 and not reported.growing_residual
        assert reported.relative_error == near((result - exact).norm() / exact.norm()), spec
        assert reported.norm_ratio == near(result.norm() / exact.norm()), spec
        owed = [
            ratio * p.grad.norm()
            for ratio, p in zip(control.residual_ratios().values(), network.parameters(), strict=False)
        ]
        assert reported.residual_ratio == near(torch.tensor(owed).norm() / exact.norm()), spec
        control.set_compression("none")
        assert not ps.stats().codecs


def check_a_runaway_residual_is_named_and_a_healthy_one_is_not():
    starved = "threshold:threshold=1000000000.0"
    with logged() as lines:
        model = ps.DistributedDataParallel(Known(), compression={"second": starved, "*": "topk:ratio=0.25"})
        train(model, range(31))
    warnings = [line for line in lines if "keeps growing" in line]
    assert len(warnings) == (ps.rank() < 2), lines
    assert all("residual of 'second'" in line and "second -> rotate" in line for line in warnings)
    figures = ps.stats().as_dict()
    assert figures["psrt/topk_ratio_0.25/residual_ratio"] > 0 and {type(x) for x in figures.values()} == {int, float}
    if ps.rank() == 0:

        def status(*options):
            return subprocess.check_output([sys.executable, "-m", "psrt", "status", *options], text=True)

        eventually(lambda: "The residual of 'second' keeps growing" in status())
        named = {codec["codec"]: codec["growing_residual"] for codec in json.loads(status("--json"))["codecs"]}
        assert named == {starved: "second", "topk:ratio=0.25": ""}
        url = f"http://127.0.0.1:{os.environ['PSRT_METRICS_PORT']}/metrics"
        eventually(
            lambda: f'psrt_codec_relative_error{{codec="{starved}"' in urllib.request.urlopen(url).read().decode()
        )
    ps.barrier()


def check_bytepss_group_call_counts_and_averages():
    from byteps.torch import ops

    assert (ops.suspend, ops.resume) == (ps.suspend, ps.resume)
    ops.byteps_torch_set_num_grads(2)
    calls = [ops.push_pull_group_sync_inplace(torch.full((2,), float(ps.rank())), name=name) for name in "abc"]
    assert [(ops.synchronize(handle).tolist(), count) for handle, count in calls] == [([1, 1], n) for n in (1, 2, 1)]


run_checks(globals(), ps.rank())
