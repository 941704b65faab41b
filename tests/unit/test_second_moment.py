"""The rule that takes noise out of Adam's second moment, and the estimate of that noise."""

import numpy as np
import pytest
import torch

from psrt import _native
from psrt.compression.arrays import bytes_of
from psrt.compression.layout import Contribution, Layout, Run
from psrt.compression.noise import Noise, Senders, agreement_of, noise_table, relative_noise
from psrt.torch._lockstep.norms import BufferNorms
from psrt.torch._lockstep.second_moment import Lowering, lower_all, lower_with_torch, lowering
from psrt.torch._runtime.optimizers import steps_as


def through_a_server(spec, by_machine, step):
    """A pair's result is the mean that a server would send without a codec, as tests/simulation shows."""
    spec = f"{spec.split(',downlink')[0]},downlink=none" if len(by_machine) == 2 else spec
    layout = Layout("float32", by_machine[0][0].shape, "mean", spec)
    run, parts = Run("x", step, 0, layout.chunks), []
    for machine, ranks in enumerate(by_machine):
        payload = memoryview(bytearray(layout.up.total_bytes))
        length = layout.encode(run, list(map(bytes_of, ranks)), machine, payload)
        parts.append(Contribution(payload[:length], len(ranks), machine))
    result, mean = memoryview(bytearray(layout.down.total_bytes)), np.empty_like(by_machine[0][0])
    layout.decode(run, result[: layout.fold(run, parts, sum(map(len, by_machine)), result)], bytes_of(mean))
    return mean


def squares(values):
    return np.square(values, dtype=float).sum()[None]


@pytest.mark.parametrize("settings", ["1", "2", "4", "2,downlink=none", "1,downlink=rotate"])
@pytest.mark.parametrize("sizes", [(1,), (1, 1), (1, 1, 1, 1), (4, 4), (3, 1), (3, 1, 2)], ids=str)
@pytest.mark.parametrize(("common", "passes"), [(0, 1), (0.5, 1), (10, 1), (0.5, 3)])
def test_the_estimate_is_what_a_server_added(settings, sizes, common, passes):
    spec, random, ranks, error, truth = f"rotate:bits={settings}", np.random.default_rng(0), sum(sizes), 0, 0
    shared = common * random.standard_normal((128, 256), np.float32)
    for step in range(passes):
        by_machine = [[shared + random.standard_normal(shared.shape, np.float32) for _ in range(n)] for n in sizes]
        own, mean = np.concatenate(by_machine), through_a_server(spec, by_machine, step)
        error, truth = error + mean - own.mean(0), truth + own.mean(0)
    noise = Noise(*noise_table([spec], [shared.shape]))
    senders = Senders(ranks, sum(n**2 for n in sizes) / ranks**2, len(sizes) == 2, passes)
    estimate = relative_noise(noise, senders, agreement_of(noise, senders, squares(own), squares(mean)))
    if ranks > 1 or passes == 1:  # a lone rank cannot tell how much its passes agree
        assert estimate == pytest.approx(squares(error) / squares(truth), rel=0.08)


@pytest.mark.parametrize("spec", ["none", "quant", "topk", "rotate:feedback=1", "rotate:momentum=0.9", "rotate:clip=1"])
def test_other_noise_is_left_alone(spec):
    assert not noise_table([spec], [(256, 256)]).any()


def by_the_rule(gradient, moment, block, noise, floor):
    expected = moment.double().clone()
    for g, v in zip(gradient.double().split(block)[:-1], expected.split(block), strict=False):
        lowered = torch.maximum(v - noise * g.square().sum(), floor * v.sum())
        v.copy_(torch.where(g == 0, v, torch.minimum(v, lowered)))
    return expected.float()


@pytest.mark.parametrize("level", _native.simd_levels())
@pytest.mark.parametrize("block", [32, 256, 4096])
def test_the_kernels_and_torch_follow_the_rule_with_the_same_bits(level, block):
    generator = torch.manual_seed(0)
    gradient, moment = torch.randn(9000, generator=generator), torch.rand(9000, generator=generator) ** 2
    gradient[::7] = 0
    rule, before = (block, 0.1 / block, 0.25 / block), _native.simd_level()
    expected, by_torch = by_the_rule(gradient, moment, *rule), moment.clone()
    assert 0.3 < (expected != moment).float().mean() < 0.8
    lower_with_torch(Lowering(gradient, by_torch, *rule))
    _native.use_simd_level(level)
    _native.denoise([Lowering(gradient, moment, *rule).fields()])
    norms = BufferNorms.read([BufferNorms(gradient, [1, 0, 8999])])
    _native.use_simd_level(before)
    torch.testing.assert_close(moment, expected)
    assert torch.equal(moment, by_torch)
    assert norms == pytest.approx([0, 0, *squares(gradient.numpy())], rel=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_blocks_run_in_memory_order(dtype):
    gradient, moment = torch.randn(8, 3, 3, 32, dtype=dtype), torch.rand(8, 3, 3, 32, dtype=dtype)
    before, permuted = moment.clone(), moment.clone().permute(0, 3, 1, 2)
    pairs = (gradient.permute(0, 3, 1, 2).contiguous(), permuted), (gradient, moment)
    lower_all(None, [lowering(*pair, 0.9, 256, 1.0) for pair in pairs])
    assert torch.equal(permuted.permute(0, 2, 3, 1), moment) and not torch.equal(moment, before)


def test_only_adams_own_step_counts():
    class Renamed(torch.optim.AdamW):
        pass

    class Different(torch.optim.Adam):
        def step(self):
            return super().step()

    kinds = torch.optim.Adam, torch.optim.AdamW, Renamed, Different, torch.optim.RAdam
    found = [steps_as(kind([torch.zeros(1, requires_grad=True)]), torch.optim.Adam) for kind in kinds]
    assert found == [True, True, True, False, False]
