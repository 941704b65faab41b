"""What crosses the simulated device's buses under DDP, and when the script waits for it."""

import sys
import threading
from pathlib import Path

import numpy as np
import torch
from checks import run_checks
from torch import nn

import psrt.torch as ps
from psrt.compression.layout import layout_of
from psrt.compression.registry import BUILT_IN
from psrt.planner.costs import CostModel, Option
from psrt.planner.planner import on_cpu
from psrt.planner.profile import Cluster, Gradient, Profile
from psrt.torch import _compat

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for

ps.init()
RANKS, DEVICE = ps.local_size(), rig_for(ps.rank()).device
SHAPES = [(64 * RANKS, 1024), (64 * RANKS,)] * 2


class Given(nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(shape) for shape in SHAPES)

    def forward(self, scale):
        return sum((weight * torch.randn(weight.shape)).sum() * scale for weight in self.weights)


def counted_step(spec, before_backward=lambda loss: None):
    """The mean of the ranks' counters in a step that no check samples."""
    model = ps.DistributedDataParallel(Given(), compression=spec, bucket_cap_mb=1)
    for step in range(4):
        before, loss = DEVICE.counts.copy(), model(1.0)
        before_backward(loss) if step == 3 else None
        loss.backward()
        model.zero_grad()
    grown, keys = DEVICE.counts - before, ("bytes down", "bytes up", "bytes inside", "waits of the script")
    return dict(zip(keys, np.mean(ps.allgather_object([grown[key] for key in keys]), 0), strict=True))


def check_the_planner_has_the_bytes_of_each_codec_on_each_device():
    tensors = tuple(Gradient(str(number), shape, 0.0) for number, shape in enumerate(SHAPES))
    model, errors = CostModel(Profile(tensors, Cluster(ps.size() // RANKS, RANKS, 1))), {}
    for spec in ("rotate:bits=1", "quant:bits=8", "rotate:clip=1", *BUILT_IN):
        spec = "dgc:warmup=0" if spec == "dgc" else spec  # a plan is for the steps after that
        layout = layout_of("float32", SHAPES[0], "mean", spec)
        has_kernel = not layout.missing_kernel if DEVICE.library else layout.only_casts
        for on_gpu in (True, False) if has_kernel and layout.lossy else (False,):
            counted = counted_step(spec if on_gpu or not has_kernel else on_cpu(spec))
            host, inside = (float(column.sum()) for column in model.traffic(Option(layout.codec.spec, on_gpu)))
            ratio = host / (counted["bytes down"] + counted["bytes up"])
            errors[spec, on_gpu] = ratio - 1, inside / counted["bytes inside"] - 1
    ps.rank() or print("the planner's errors:", {key: np.round(pair, 3).tolist() for key, pair in errors.items()})
    if ("threshold", True) in errors:  # its payloads depend on the values, and the planner takes the largest
        assert errors.pop(("threshold", True))[0] > -0.05
    assert not {key: pair for key, pair in errors.items() if max(map(abs, pair)) > 0.05}


def check_a_rank_copies_only_its_share_and_casts_on_the_device():
    dense = sum(4 * np.prod(shape) for shape in SHAPES)
    for spec, bytes_of_a_value in (("none", 4), ("rotate:device=cpu", 4), ("u8bit", 4), ("bf16", 2)):
        counted, share = counted_step(spec), dense / RANKS * bytes_of_a_value / 4
        assert all(abs(counted[way] / share - 1) < 0.01 for way in ("bytes down", "bytes up")), (spec, counted)


def check_no_hook_waits_for_the_device():
    """The device makes no gradient until every hook has returned."""
    for spec in ("none", "rotate"):
        hooks_are_done, was_awaited = threading.Event(), []

        def withhold(loss, hooks_are_done=hooks_are_done, was_awaited=was_awaited):
            DEVICE.current.queue.append(lambda: was_awaited.append(not hooks_are_done.wait(20)))
            loss.register_hook(lambda _: _compat.after_backward(hooks_are_done.set))

        assert counted_step(spec, withhold)["waits of the script"] == 0 and was_awaited == [False]


run_checks(globals(), ps.rank())
ps.shutdown()
