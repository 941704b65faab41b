"""A script's own reductions, and ZeroRedundancyOptimizer, under psrt exec with rotate."""

import functools

import torch
import torch.distributed as dist
from checks import run_checks
from models import assert_same_on_all_ranks
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import psrt.torch as ps

dist.init_process_group("gloo")
RANK, SIZE, SHAPE = dist.get_rank(), dist.get_world_size(), (240, 256)
EXACT = dist.new_group()
scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def noise(seed, rank=RANK):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(100 * seed + rank))


def total(seed):
    return sum(noise(seed, rank) for rank in range(SIZE))


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


def sent_by(action):
    before = ps.stats().bytes_sent
    action()
    dist.all_reduce(sent := torch.tensor(ps.stats().bytes_sent - before))
    return int(sent)


def with_gradient(seed, kind=torch.optim.SGD):
    (parameter := nn.Parameter(torch.zeros(SHAPE))).grad = noise(seed)
    return parameter, kind([parameter], 0.0)


@functools.cache
def attach():
    """Other tensors come first, so the third call is the first that shows a gradient, and the fourth decides."""
    for _ in range(2):
        dist.all_reduce(noise(0))
    for _ in range(2):
        parameter, _optimizer = with_gradient(0)
        dist.all_reduce(parameter.grad)
        torch.testing.assert_close(parameter.grad, total(0))


def check_gradients_are_compressed_in_every_form_of_the_call():
    attach()
    for seed, (call, divisor) in enumerate(
        [
            (lambda p: dist.all_reduce(p.grad), 1),
            (lambda p: dist.all_reduce(p.grad.data, dist.ReduceOp.AVG), SIZE),
            (lambda p: dist.all_reduce(p.grad, async_op=True).wait(), 1),
            (lambda p: (dist.all_reduce(p.grad, async_op=True), dist.barrier()), 1),
            (torch.compile(lambda p: dist.all_reduce(p.grad, async_op=True).wait(), backend="eager"), 1),
            (lambda p: dist.all_reduce(p.grad, async_op=True).get_future().wait(), 1),
        ]
    ):
        parameter, _optimizer = with_gradient(seed)
        assert sent_by(functools.partial(call, parameter)) < 2 * parameter.nbytes / 8
        assert 0.2 < error_of(parameter.grad, total(seed) / divisor) < 0.45
        assert_same_on_all_ranks([parameter.grad])
    parameter, _optimizer = with_gradient(5)
    scatter(part := torch.empty(SHAPE[0] // SIZE, SHAPE[1]), parameter.grad, dist.ReduceOp.AVG)
    assert 0.2 < error_of(part, total(5).chunk(SIZE)[RANK] / SIZE) < 0.45 and parameter.grad.equal(noise(5))


def check_anything_else_arrives_exact():
    attach()
    parameter, _optimizer = with_gradient(1)
    parameter.data.copy_(noise(1))
    for tensor in (noise(1), parameter.data, parameter.grad.clone(), parameter.grad if RANK else noise(1)):
        dist.all_reduce(tensor)
        torch.testing.assert_close(tensor, total(1))
    parameter, _optimizer = with_gradient(1)
    dist.all_reduce(parameter.grad, dist.ReduceOp.MAX)
    assert parameter.grad.equal(torch.stack([noise(1, rank) for rank in range(SIZE)]).amax(0))


def check_a_later_model_and_a_thawed_layer_are_compressed_too():
    attach()
    for height in (200, 220):
        optimizer = torch.optim.SGD([parameter := nn.Parameter(torch.zeros(height, SHAPE[1]), requires_grad=False)])
        for _ in range(2 * (height == 220)):
            dist.all_reduce(torch.zeros_like(parameter))
        errors = []
        for step in range(3):
            parameter.requires_grad_().grad = noise(step)[:height]
            dist.all_reduce(parameter.grad)
            errors.append(error_of(parameter.grad, total(step)[:height]))
            optimizer.step()
        assert errors[0] < 1e-6 and 0.2 < errors[-1] < 0.45


def check_a_gradient_is_compressed_once_in_a_step():
    attach()
    parameter, optimizer = with_gradient(2)
    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)
    dist.all_reduce(parameter.grad.copy_(noise(3)))
    torch.testing.assert_close(parameter.grad, total(3))
    optimizer.step()
    dist.all_reduce(parameter.grad.copy_(noise(3)))
    assert error_of(parameter.grad, total(3)) > 0.2


def check_adam_gets_the_exact_second_moment():
    attach()
    moments = []
    for group in (EXACT, None):
        parameter, optimizer = with_gradient(0, torch.optim.Adam)
        for step in range(20):
            dist.all_reduce(parameter.grad.copy_(noise(step)), group=group)
            optimizer.step()
        moments.append(float(optimizer.state[parameter]["exp_avg_sq"].mean()))
    assert 0.98 < moments[1] / moments[0] < 1.03  # 1.13 without the correction


class Linear(nn.Module):
    """Its input is the gradient of each of its weights."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(SHAPE) for _ in range(SIZE + 1))
        self.frozen = nn.Parameter(torch.ones(SHAPE), requires_grad=False)

    def forward(self, x):
        return sum((weight * x).sum() for weight in self.weights)


def zero_training(**options):
    model = nn.parallel.DistributedDataParallel(Linear())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0, **options)

    def step(number):
        """Returns the bytes of its broadcasts, and the change that it stands for."""
        optimizer.zero_grad()
        model(noise(number)).backward()
        for weight in model.module.weights:
            weight.grad[:, ::3] = 0
        return sent_by(optimizer.step), -torch.stack([weight.grad for weight in model.module.weights])

    return model.module, step


def check_zero_sends_differences_and_loses_nothing_of_them():
    for options in ({}, {"parameters_as_bucket_view": True}):
        model, step = zero_training(**options)
        sent, changes = zip(*map(step, range(16)), strict=True)
        assert_same_on_all_ranks(model.parameters())
        weights = torch.stack(list(model.weights)).detach()
        assert 0 < (weights - sum(changes)).norm() < 0.2 * changes[-1].norm() and not weights[..., ::3].any()
        assert 0 < sent[-1] < weights.nbytes / 7


def check_zeros_broadcast_still_mends_replicas_and_carries_infinities():
    model, step = zero_training()
    changes = [step(number)[1] for number in range(2)]
    model.weights[0].data[0, 1] += RANK
    changes.append(step(2)[1])
    assert_same_on_all_ranks(model.parameters())
    torch.testing.assert_close(torch.stack(list(model.weights))[:, 1:], sum(changes)[:, 1:])
    model.weights[0].data[0, 1] = torch.inf
    step(3)
    assert (~model.weights[0].isfinite()).sum() == 1


run_checks(globals(), RANK, 60)
