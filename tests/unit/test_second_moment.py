"""The rule that takes noise out of Adam's second moment, and the estimate of that noise."""

import numpy as np
import pytest
import torch

from psrt import _native
from psrt.compression.arrays import bytes_of
from psrt.compression.layout import Contribution, Layout, Run
from psrt.compression.noise import Senders, noise_of, relative_noise
from psrt.torch._lockstep.second_moment import denoise, denoise_with_torch, steps_as


def through_a_server(spec, by_machine, step):
    layout = Layout("float32", by_machine[0][0].shape, "mean", spec)
    run, parts = Run("x", step, 0, layout.chunks), []
    for machine, ranks in enumerate(by_machine):
        payload = memoryview(bytearray(layout.up.total_bytes))
        parts.append(
            Contribution(
                payload[: layout.encode(run, list(map(bytes_of, ranks)), machine, payload)], len(ranks), machine
            )
        )
    result, mean = memoryview(bytearray(layout.down.total_bytes)), np.empty_like(by_machine[0][0])
    layout.decode(run, result[: layout.fold(run, parts, sum(map(len, by_machine)), result)], bytes_of(mean))
    return mean


@pytest.mark.parametrize("spec", ["rotate:bits=1", "rotate", "rotate:bits=4", "rotate:downlink=none"])
@pytest.mark.parametrize("sizes", [(1,), (1, 1), (1, 1, 1, 1), (4, 4), (3, 1)], ids=str)
@pytest.mark.parametrize(("common", "passes"), [(0, 1), (0.5, 1), (10, 1), (0.5, 3)])
def test_the_estimate_is_what_a_server_added(spec, sizes, common, passes):
    random, ranks, error, truth = np.random.default_rng(0), sum(sizes), 0, 0
    shared = common * random.standard_normal((128, 256), np.float32)
    for step in range(passes):
        by_machine = [[shared + random.standard_normal(shared.shape, np.float32) for _ in range(n)] for n in sizes]
        own, mean = np.concatenate(by_machine), through_a_server(spec, by_machine, step)
        error, truth = error + mean - own.mean(0), truth + own.mean(0)
    senders = Senders(ranks, sum(n**2 for n in sizes) / ranks**2, passes)
    estimate = relative_noise(noise_of(spec), senders, float(np.square(own).sum()), float(np.square(mean).sum()))
    if ranks > 1 or passes == 1:  # a lone rank cannot tell how much its passes agree
        assert estimate == pytest.approx(np.square(error).sum() / np.square(truth).sum(), rel=0.08)


@pytest.mark.parametrize("spec", ["none", "quant", "topk", "rotate:feedback=1", "rotate:momentum=0.9", "rotate:clip=1"])
def test_other_noise_is_left_alone(spec):
    assert noise_of(spec) is None


def by_the_rule(gradient, moment, noise, floor):
    expected = moment.double().clone()
    for g, v in zip(gradient.double().split(64)[:-1], expected.split(64), strict=False):
        lowered = torch.maximum(v - noise * g.square().mean(), floor * v.mean())
        v.copy_(torch.where(g == 0, v, torch.minimum(v, lowered)))
    return expected.float()


@pytest.mark.parametrize("way", [*_native.simd_levels(), "torch"])
def test_each_implementation_follows_the_rule(way):
    generator = torch.manual_seed(0)
    gradient, moment = torch.randn(1000, generator=generator), torch.rand(1000, generator=generator) ** 2
    gradient[::7] = 0
    expected, before = by_the_rule(gradient, moment, 0.1, 0.25), _native.simd_level()
    assert 0.3 < (expected != moment).float().mean() < 0.8
    if way == "torch":
        denoise_with_torch(gradient, moment, 64, 0.1, 0.25)
    else:
        _native.use_simd_level(way)
        _native.denoise(gradient.numpy().data, moment.numpy().data, 64, 0.1, 0.25)
        _native.use_simd_level(before)
    torch.testing.assert_close(moment, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blocks_run_in_memory_order(dtype):
    gradient, moment = torch.randn(8, 3, 3, 32, dtype=dtype), torch.rand(8, 3, 3, 32, dtype=dtype)
    permuted = moment.clone().permute(0, 3, 1, 2)
    denoise(gradient.permute(0, 3, 1, 2).contiguous(), {"exp_avg_sq": permuted}, 0.9, 256, 1.0)
    denoise(gradient, {"exp_avg_sq": moment}, 0.9, 256, 1.0)
    assert torch.equal(permuted.permute(0, 2, 3, 1), moment)


def test_only_adams_own_step_counts():
    class Renamed(torch.optim.AdamW):
        pass

    class Different(torch.optim.Adam):
        def step(self):
            return super().step()

    kinds = torch.optim.Adam, torch.optim.AdamW, Renamed, Different, torch.optim.RAdam
    found = [steps_as(kind([torch.zeros(1, requires_grad=True)]), torch.optim.Adam) for kind in kinds]
    assert found == [True, True, True, False, False]
