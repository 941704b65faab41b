"""Scripts with collectives of their own in every layer's backward, for every way to attach.

The simulated device fails a collective of psrt's unless its machine's ranks have launched the same ones before it.
"""

import os
import sys
import time
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from checks import logged, run_checks
from models import assert_same_on_all_ranks, batch, loss_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import psrt.torch as ps
from psrt.errors import SetupError
from psrt.torch._runtime import residents, sessions

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for

ps.init()
RANK, SIZE, RIG = ps.rank(), ps.size(), rig_for(ps.rank())
dist.destroy_process_group() if dist.is_initialized() else None
dist.init_process_group(RIG.backend)
STEPS, WIDTH = 6, 300
TorchDdp = nn.parallel.DistributedDataParallel


class Net(nn.Module):
    def __init__(self, talks=True):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList([nn.Linear(8, WIDTH), *(nn.Linear(WIDTH, WIDTH) for _ in range(4))])
        self.spare, self.talks = nn.Linear(WIDTH, WIDTH), talks
        self.to(RIG.place)

    def _talk(self, gradient):
        time.sleep(0.002 * ((RANK + int(time.monotonic() * 1000)) % 3))
        dist.all_reduce(gradient.sum())

    def forward(self, x, uses_spare=True):
        for layer in self.layers:
            x = layer(x).tanh()
            if self.talks:
                x.register_hook(self._talk)
        return x + self.spare(x.detach()) if uses_spare else x


def train(model, optimizers, steps=STEPS, uses_spare=lambda step, rank: True, ranks=(RANK,)):
    for step in range(steps):
        losses = (loss_of(model(batch(step, rank).to(RIG.place), uses_spare(step, rank)) - 1) for rank in ranks)
        (sum(losses) / len(ranks)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def sgd(module):
    return torch.optim.SGD(module.parameters(), 0.05)


def assert_as_one_process(network, **options):
    train(alone := Net(talks=False), [sgd(alone)], ranks=range(SIZE), **options)
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in network.parameters()]
    torch.testing.assert_close(weights, list(alone.parameters()), rtol=0, atol=1e-5)
    assert_same_on_all_ranks(weights)


class Collectives:
    """Asserts whether psrt launches any of its own meanwhile."""

    def __init__(self, expected):
        self._expected = expected and ps.local_size() > 1

    def __enter__(self):
        self._before = RIG.simulated and RIG.device.counts["collectives"]

    def __exit__(self, error, *_):
        assert error or not RIG.simulated or (RIG.device.counts["collectives"] > self._before) == self._expected


def on_odd_ranks(step, rank):
    return (step + rank) % 2 == 1


def check_ddp():
    for options in ({}, {"gradient_as_bucket_view": True}, {"static_graph": True}, None):
        ps.register_hook(model := TorchDdp(Net(), bucket_cap_mb=0.3, **options or {}))
        if options is None:
            model._set_static_graph()
        with Collectives(True):
            train(model, [sgd(model)])
        assert_as_one_process(model.module)


def check_psrts_ddp_with_a_codec():
    model = ps.DistributedDataParallel(Net(), compression="rotate", bucket_cap_mb=0.3)
    with Collectives(True):
        train(model, [sgd(model)], 20)
    assert_same_on_all_ranks(model.parameters())


def check_ddp_with_unused_parameters():
    ps.register_hook(model := TorchDdp(Net(), find_unused_parameters=True))
    with Collectives(True):
        train(model, [sgd(model)], uses_spare=on_odd_ranks)
    assert_as_one_process(model.module, uses_spare=on_odd_ranks)


def check_ddp_under_join():
    weights = []
    for is_hooked in (False, True):
        model = TorchDdp(Net(talks=False), find_unused_parameters=True, bucket_cap_mb=0.3)
        ps.register_hook(model) if is_hooked else None
        with Collectives(is_hooked), model.join():
            train(model, [sgd(model)], 2 + 2 * (RANK % 2))
        weights.append(list(model.parameters()))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def check_the_optimizer_though_ranks_use_different_parameters():
    optimizer = ps.DistributedOptimizer(sgd(model := Net()), model.named_parameters())
    with Collectives(True):
        train(model, [optimizer], uses_spare=on_odd_ranks)
    assert_as_one_process(model, uses_spare=on_odd_ranks)


def check_two_optimizers_of_which_some_ranks_reach_only_one():
    for uses_spare in (on_odd_ranks, lambda step, rank: step % 2 or rank < ps.local_size()):
        model = Net(talks=False)
        optimizers = [
            ps.DistributedOptimizer(sgd(part), part.named_parameters()) for part in (model.spare, model.layers)
        ]
        train(model, optimizers, uses_spare=uses_spare)
        assert_as_one_process(model, uses_spare=uses_spare)


def check_cross_barrier():
    optimizer = ps.CrossBarrier(model := Net(), sgd(model))
    with Collectives(False):
        train(model, [optimizer])
        optimizer.synchronize()
    assert_as_one_process(model)


def check_paces():
    for pace in (ps.LocalSteps(1, lr=1, momentum=0), ps.FirstK(SIZE)):
        optimizer = ps.DistributedOptimizer(sgd(model := Net()), model.named_parameters(), pace=pace)
        with Collectives(False):
            train(model, [optimizer])
            optimizer.finish()
        assert_as_one_process(model)


def check_push_pull_in_hooks():
    model, handles = Net(), []
    for name, parameter in model.named_parameters():
        parameter.register_post_accumulate_grad_hook(
            lambda p, name=name: handles.append(ps.push_pull_async_inplace(p.grad, name=name))
        )
    (optimizer := sgd(model)).register_step_pre_hook(lambda *_: [ps.synchronize(handle) for handle in handles].clear())
    with Collectives(False):
        train(model, [optimizer])
    assert_as_one_process(model)


def check_hsdp():
    machines = sessions.current().engine.topology.machines_of(())
    mesh = init_device_mesh(RIG.place.type, (len(machines), ps.local_size()), mesh_dim_names=("replicate", "shard"))
    model = Net()
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    ps.register_hook(model)
    with Collectives(False):
        train(model, [sgd(model)])
    assert_as_one_process(model)


def check_a_step_that_a_graph_captures_is_left_to_torch_or_refused():
    """A real capture needs more of a script than this one does, so only the question is answered for it."""
    ps.register_hook(model := TorchDdp(Net()), "rotate")
    own = ps.DistributedDataParallel(Net(talks=False))
    with mock.patch.object(residents, "is_capturing", lambda place: True), logged() as lines, Collectives(False):
        train(model, [sgd(model)])
        with unittest.TestCase().assertRaisesRegex(SetupError, "CUDA graph"):
            train(own, [], 1)
    assert_as_one_process(model.module)
    assert sum("left to the script's own all-reduce" in line for line in lines) == (RANK == 0)


def check_the_simulated_device_notices_another_order():
    if not RIG.simulated or ps.local_size() == 1:
        return
    store = sessions.current().new_store()
    group = RIG.device.process_group(store, RANK, SIZE, 60)
    stream, own, everyone = RIG.device.stream(), torch.ones(1), torch.ones(SIZE)
    work = dist.all_reduce(torch.ones(1), async_op=True) if RANK else None
    with stream.as_current():
        group.all_gather_single(everyone, own, None)
    (work or dist.all_reduce(torch.ones(1), async_op=True)).wait()
    with unittest.TestCase().assertRaisesRegex(AssertionError, "different orders"):
        stream.record().synchronize()


run_checks(globals(), RANK)
if RANK == 0:
    time.sleep(float(os.environ.get("LATE_SECONDS", 0)))
ps.shutdown()
