"""FSDP2 over all ranks, against stock FSDP2 on Gloo. It runs on machines of any sizes."""

import contextlib
import copy
import dataclasses
import functools
import gc
import sys
import types
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import logged, run_checks
from models import assert_same_on_all_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.utils.checkpoint import checkpoint

import psrt.torch as ps
from psrt.errors import SetupError
from psrt.torch._runtime import host_memory
from psrt.torch._sharding import auto, gradients, weights
from psrt.torch._tuning.survey import Survey

dist.init_process_group("gloo")
ps.init()
RANK, SIZE = ps.rank(), ps.size()
MESH = dist.device_mesh.init_device_mesh("cpu", (SIZE,))
SGD = functools.partial(torch.optim.SGD, lr=0.1, momentum=0.5)
BF16 = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Net(nn.Module):
    """With tied weights, uneven shards, an empty one, and a frozen layer."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.table, self.head = nn.Embedding(301, 120), nn.Linear(120, 301)
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(120, 211), nn.Tanh(), nn.Linear(211, 120)) for _ in "ab")
        self.blocks[1][0].requires_grad_(False)
        self.down, self.up = nn.Linear(120, 1), nn.Linear(1, 120)
        self.run = lambda block, x: block(x)

    def forward(self, x):
        x = self.table(x)
        for block in self.blocks:
            x = x + self.run(block, x)
        return self.head(x + self.up(self.down(x))) / 10


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def joined(tensors):
    return torch.cat([whole(tensor).detach().float().flatten() for tensor in tensors])


class Trainer:
    def __init__(self, compression, kind=SGD, net=Net, **options):
        self.model = net()
        parts = options.pop("parts", lambda model: model.blocks)
        for module in (*parts(self.model), self.model):
            fully_shard(module, mesh=MESH, **options)
        self.optimizer = kind(self.model.parameters())
        self.control = compression and ps.register_hook(self.model, compression)

    def loss(self, number):
        x = torch.randint(200, (64,), generator=torch.Generator().manual_seed(100 * number + RANK))
        return nn.functional.cross_entropy(self.model(x).float(), (x + 1) % 200)

    def train(self, steps=range(3), after=lambda self, step: None):
        for step in steps:
            self.loss(step).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            after(self, step)
        return self

    def weights(self):
        self.model.reshard()
        return joined(self.model.parameters())

    def gradients(self):
        return joined(p.grad for p in self.model.parameters() if p.grad is not None)

    def gathered(self):
        """What a forward pass would compute with."""
        modules = self.model, *self.model.blocks
        for module in modules:
            module.reshard(), module.unshard()
        found = joined(self.model.parameters())
        for module in modules:
            module.reshard()
        assert_same_on_all_ranks([found])
        return found


def assert_as_stock(run=lambda trainer: trainer.train().weights(), tolerance=1e-5, **options):
    found, expected = (run(Trainer(compression, **options)) for compression in ("none", None))
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert not torch.allclose(expected, Trainer(None, **options).weights()[: len(expected)], atol=10 * tolerance)


def error_of(found, expected):
    return float((found - expected).norm() / expected.norm())


def all_ranks_sent(action):
    before = ps.stats().bytes_sent
    action()
    dist.all_reduce(sent := torch.tensor(ps.stats().bytes_sent - before))
    return int(sent)


def check_a_dozen_clipped_steps():
    assert_as_stock(lambda trainer: trainer.train(range(12)).weights())


def check_ways_to_reshard_group_and_place():
    assert_as_stock(reshard_after_forward=False)
    assert_as_stock(parts=lambda model: [[model.down, model.up], *model.blocks])
    assert_as_stock(offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_as_stock(shard_placement_fn=lambda p: Shard(1) if p.shape[1:] == (120,) else None)
    if SIZE == 4:
        assert_as_stock(reshard_after_forward=2)


def check_activation_checkpointing():
    def run(trainer):
        trainer.model.run = functools.partial(checkpoint, use_reentrant=is_reentrant)
        return trainer.train().weights()

    for is_reentrant in (False, True):  # noqa: B007
        assert_as_stock(run)


def check_mixed_precision_and_mixed_dtypes():
    def with_a_narrow_frozen_layer():
        (net := Net()).blocks[1][0].bfloat16().register_forward_pre_hook(lambda _, x: x[0].bfloat16())
        net.blocks[1][0].register_forward_hook(lambda _, x, out: out.float())
        return net

    for policy in (BF16, MixedPrecisionPolicy(torch.bfloat16), MixedPrecisionPolicy(torch.float16)):
        assert_as_stock(tolerance=5e-4, mp_policy=policy)
    assert_as_stock(tolerance=5e-5, net=with_a_narrow_frozen_layer)
    for options in ({"mp_policy": BF16}, {"net": with_a_narrow_frozen_layer}):
        trainer = Trainer("rotate", **options).train()
        assert 0 < error_of(trainer.gathered(), trainer.weights()) < 4e-3


def check_accumulation_and_divide_factors():
    def run(trainer):
        for module in (trainer.model, *trainer.model.blocks):
            module.set_gradient_divide_factor(0.5), module.set_force_sum_reduction_for_comms(True)
        for number in range(6):
            trainer.model.set_requires_gradient_sync(number % 3 > 0)
            trainer.loss(number).backward()
        return trainer.gradients()

    assert_as_stock(run)
    with mock.patch.object(gradients, "_BYTES_UNDER_WAY", 1), mock.patch.object(weights, "BYTES_AHEAD", 1):
        assert_as_stock(run)


def check_a_failed_backward_pass_leaves_nothing_behind():
    def fail(_):
        raise KeyError

    def run(trainer):
        hook = trainer.model.table.register_forward_hook(lambda _, x, out: out.register_hook(fail) and None)
        with pytest.raises(KeyError):
            trainer.loss(9).backward()
        hook.remove(), trainer.model.reset_iter_state(), trainer.optimizer.zero_grad(set_to_none=False)
        return trainer.train().weights()

    assert_as_stock(run)


def check_gradients_are_unbiased_and_the_owners_part_is_exact():
    (stock := Trainer(None)).loss(0).backward()
    trainer, passes = Trainer("rotate:bits=1"), 25
    trainer.loss(0).backward()
    once = error_of(trainer.gradients(), stock.gradients())
    for _ in range(passes - 1):
        trainer.loss(0).backward()
    assert 0.2 < once < 0.571**0.5 and error_of(trainer.gradients() / passes, stock.gradients()) < 1.3 * once / 5
    for each in (stock, trainer):
        each.optimizer.zero_grad(), (each.loss(0) * (RANK == 0)).backward()
    if RANK == 0:
        found, expected = (each.model.table.weight.grad.to_local() for each in (trainer, stock))
        torch.testing.assert_close(found, expected)


def check_the_copy_keeps_up_and_the_weights_stay_the_optimizers():
    def compare(trainer, step):
        history.append(trainer.weights())
        assert 0 < (trainer.gathered() - history[-1]).norm() < 0.13 * (history[-1] - history[-2]).norm()

    history = [(trainer := Trainer("rotate", torch.optim.AdamW)).weights()]
    assert trainer.gathered().equal(history[0])
    trainer.train(range(8), compare)
    assert whole(trainer.model.blocks[1][0].weight).equal(Net().blocks[1][0].weight)


def check_weights_cross_once_for_each_step():
    trainer = Trainer("none").train(range(1))
    with torch.no_grad():
        after_a_step, again = (all_ranks_sent(lambda: trainer.loss(0)) for _ in range(2))
    trained = sum(p.numel() * 4 for p in Net().parameters() if p.requires_grad)
    assert trained < after_a_step < 1.15 * trained and again < 0.02 * trained


def check_the_copy_follows_every_edit_exactly():
    def on_one_rank_through_data(model):
        if RANK == 1:
            for parameter in model.parameters():
                parameter.to_local().data.mul_(0.5)

    def clamp(model):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.clamp_(-0.005, 0.005)

    other, trainer = Trainer(None, net=lambda: Net(1)).model, Trainer("rotate")
    loads = (lambda model, a=assign: model.load_state_dict(other.state_dict(), assign=a) for assign in (False, True))
    for edit in (on_one_rank_through_data, clamp, *loads):
        trainer.train(range(2)).model.reshard()
        edit(trainer.model)
        found, expected = trainer.gathered(), trainer.weights()
        assert found.equal(expected)
    torch.testing.assert_close(trainer.loss(0), Trainer(None, net=lambda: Net(1)).loss(0))


def check_an_edit_is_not_taken_for_the_step_that_follows_it():
    trainer = Trainer("rotate").train(range(1))
    trainer.loss(0).backward()
    trainer.model.load_state_dict(Trainer(None, net=lambda: Net(1)).model.state_dict())
    trainer.optimizer.step()
    assert trainer.gathered().equal(trainer.weights())


def check_the_copy_follows_after_a_forward_pass_that_failed():
    def run(trainer):
        hook = trainer.model.blocks[1].register_forward_pre_hook(mock.Mock(side_effect=KeyError))
        with pytest.raises(KeyError), torch.no_grad():
            trainer.loss(0)
        hook.remove()
        trainer.model.load_state_dict(Trainer(None, net=lambda: Net(1)).model.state_dict())
        return trainer.train().weights()

    assert_as_stock(run)


def check_an_infinite_weight_stays_in_its_place():
    def masked():
        (net := Net()).blocks[0][0].weight.data[3, 5] = -torch.inf
        return net

    trainer = Trainer("rotate", net=masked)
    trainer.gathered()
    for parameter in trainer.model.parameters():
        parameter.grad = torch.ones_like(parameter)
    trainer.optimizer.step()
    assert (~trainer.gathered().isfinite()).sum() == 1


def check_adams_second_moment_loses_the_noise():
    def moments(compression):
        trainer = Trainer(compression, functools.partial(torch.optim.Adam, lr=0))
        for step in range(6):
            for number in range(passes):
                trainer.loss(passes * step + number).backward()
            trainer.optimizer.step(), trainer.optimizer.zero_grad()
        return joined([trainer.optimizer.state[trainer.model.blocks[0][0].weight]["exp_avg_sq"]]).sum()

    for passes in (1, 3):  # noqa: B007
        expected = moments(None)
        with mock.patch("psrt.torch._sharding.noise.lower_after_step"):
            excess = moments("rotate:bits=1") - expected
        assert excess > 0.03 * expected and abs(moments("rotate:bits=1") - expected) < 0.25 * excess


def check_a_run_resumes_bit_for_bit():
    def state_of(trainer):
        return dict(zip("mo", get_state_dict(trainer.model, trainer.optimizer), strict=True))

    for steps, options in ((1, {}), (3, {"mp_policy": BF16})):
        first, second = (Trainer("rotate", torch.optim.AdamW, **options) for _ in range(2))
        dcp.save(state_of(first.train(range(steps))), checkpoint_id=(path := Path(sys.argv[1], f"after {steps}")))
        dcp.load(state := state_of(second), checkpoint_id=path)
        set_state_dict(second.model, second.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert second.weights().equal(first.weights())
        assert second.train(range(3, 6)).weights().equal(first.train(range(3, 6)).weights())


def check_a_full_state_leaves_the_copy_out():
    trainer, options = Trainer("rotate").train(), StateDictOptions(full_state_dict=True)
    of_model, of_optimizer = get_state_dict(trainer.model, trainer.optimizer, options=options)
    assert sum(map(len, of_optimizer["psrt"].values())) < 40_000
    (resumed := Trainer("rotate").train(range(1))).gathered()
    set_state_dict(
        resumed.model, resumed.optimizer, model_state_dict=of_model, optim_state_dict=of_optimizer, options=options
    )
    assert resumed.gathered().equal(trainer.weights())


def check_a_state_that_fits_only_one_rank_is_unused():
    state = (trainer := Trainer("rotate").train()).model.state_dict()
    dist.broadcast_object_list(of_rank_0 := [copy.deepcopy(state._metadata) if RANK == 0 else None])
    state._metadata = of_rank_0[0]
    with logged() as lines:
        (resumed := Trainer("rotate")).model.load_state_dict(state)
        assert resumed.gathered().equal(trainer.weights())
    assert RANK or any("is unused" in line for line in lines)


def check_training_goes_on_after_inference_mode():
    def evaluate(trainer, step):
        with torch.inference_mode():
            trainer.loss(0)
        trainer.model.reshard()

    trainer = Trainer("rotate").train(range(1), evaluate).train(range(1, 3))
    assert error_of(trainer.gathered(), trainer.weights()) < 1e-3


def check_a_deleted_model_is_freed():
    trainer = Trainer("rotate").train(range(1))
    references = [weakref.ref(each) for each in (trainer.model, trainer.control._synchronizer.table.gathered)]
    del trainer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def check_a_weight_that_does_not_change_stays_as_it_is():
    def mask(parameter):
        parameter.grad.to_local()[:, ::3] = 0

    trainer = Trainer("rotate")
    trainer.model.blocks[0][0].weight.register_post_accumulate_grad_hook(mask)
    block = trainer.train().model.blocks[0]
    block.unshard()
    is_unchanged = block[0].weight == Net().blocks[0][0].weight
    assert is_unchanged[:, ::3].all() and is_unchanged[:, 1::3].float().mean() < 0.5


def check_a_host_without_room_for_the_copy():
    without_room = mock.patch.object(host_memory, "available_bytes", return_value=1000)
    with without_room if RANK == SIZE - 1 else contextlib.nullcontext(), logged() as lines:
        assert_as_stock()
        trainer = Trainer("rotate").train()
    assert RANK or any("has only 1 kB free" in line.replace("1.0 ", "1 ").replace("1.00 ", "1 ") for line in lines), (
        lines
    )
    assert 1e-3 < error_of(trainer.gathered(), trainer.weights()) < 1e-2
    assert trainer.gathered().equal(trainer.gathered())


def check_small_adapters_are_compressed_though_the_first_pass_had_them_off():
    def gradients_of(compression):
        model = nn.Sequential(*(nn.Linear(60, 60, bias=False) for _ in range(3))).requires_grad_(False)
        for module in (*model, model):
            fully_shard(module, mesh=MESH)
        compression and ps.register_hook(model, compression)
        with torch.no_grad():
            model(x := torch.randn(90, 60, generator=torch.Generator().manual_seed(RANK)))
        model.requires_grad_()(x).square().sum().backward()
        return joined(p.grad for p in model.parameters())

    found, expected = (torch.manual_seed(0) and gradients_of(compression) for compression in ("rotate", None))
    assert 0.05 < error_of(found, expected) < 0.45


def check_codecs_change_between_steps():
    trainer = Trainer("blocks.0.* -> quant; bf16").train()
    trainer.control.set_compression("none")
    assert trainer.train().gathered().equal(trainer.weights())


def check_auto_follows_the_clock():
    def chosen(seconds, bandwidth, kind=torch.optim.AdamW):
        """A step computes for 0.1 s, and then waits for its bytes."""

        def network(survey):
            return dataclasses.replace(survey.members(), bandwidth=bandwidth), None

        def monotonic():
            tuner = sys._getframe(1).f_locals["self"]
            return (tuner._moments or [0])[-1] + 0.1 + tuner._rungs(2)[tuner.way].link_seconds

        with contextlib.ExitStack() as patches, logged() as lines:
            patches.enter_context(mock.patch.object(Survey, "network", network))
            patches.enter_context(mock.patch.object(Survey, "stock_seconds", return_value=seconds))
            patches.enter_context(
                mock.patch.multiple(auto, time=types.SimpleNamespace(monotonic=monotonic), _WARM_UP=0, _TIMED=1)
            )
            trainer = Trainer("auto", kind).train(range(7))
        dist.broadcast_object_list(lines := [[line for line in lines if "auto chose" in line]])
        [[line]] = lines
        return line.partition("auto chose ")[2].partition(": a step")[0], trainer.weights()

    stocks = Trainer(None, torch.optim.AdamW).train(range(7)).weights()
    (way, found), (exact_way, exact) = chosen(0.001, 1e8), chosen(1, 1e10)
    assert (way, exact_way) == ("FSDP's own collectives", "none") and found.equal(stocks)
    assert error_of(exact, stocks) < 1e-4
    assert chosen(10, 1e6)[0] == "rotate" and chosen(10, 1e6, torch.optim.RMSprop)[0] == "rotate:bits=4"


def check_what_cannot_work_is_refused():
    for compression, reason in {"topk": "feedback", "thc": "needs a server", "auto:codec=onebit": "feedback"}.items():
        with pytest.raises(SetupError, match=f"sharded over all ranks.*{reason}"):
            Trainer(compression)
    with pytest.raises(SetupError, match="local steps need a replica"):
        ps.register_hook(Trainer(None).model, pace="auto")
    with pytest.raises(SetupError, match="sharded over all ranks"):
        Trainer("rotate").control.set_compression("topk")


run_checks(globals(), RANK, 60)
