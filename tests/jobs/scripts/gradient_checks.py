"""No gradient is stepped on unaveraged, nothing is matched by position, and divergence is reported."""

import contextlib
import copy
import functools
import io
import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from checks import logged, run_checks
from models import Layers, Lookup, assert_same_on_all_ranks, batch, failing_backward, loss_of, mlp
from optimizer_checks import RANK, SIZE, Setting, compared, sgd
from torch import nn, optim
from torch.testing._internal.two_tensor import TwoTensor

import psrt.torch as ps
from psrt.errors import PsrtError

LAST = SIZE - 1


def by_hand(setting, parameter, step, ranks=range(SIZE)):
    """This process's share of a mean in which other ranks than `ranks` count as zeros."""
    own = [batch(50 + step, rank, *parameter.shape) for rank in setting.ranks if rank in ranks]
    return sum(own) / len(setting.ranks) if own else None


def edited(edit, make_model=Layers, forward=None):
    def scenario(setting):
        model = make_model()
        optimizer = setting.wrap(model, optim.SGD(model.parameters(), 0.1, momentum=0.5))
        for step in range(3):
            optimizer.zero_grad()
            setting.loss(model, step, forward and (lambda step, rank: forward(model, batch(step, rank)))).backward()
            edit(setting, model, step)
            optimizer.step()
        assert not setting.wrapper or assert_same_on_all_ranks(model.parameters()) is None
        return copy.deepcopy(model.state_dict())

    return scenario


def accumulated(way, compression, passes, hides_output=False):
    """The gradient of a linear loss: its relative error after so many passes that each communicate."""
    model = network = nn.Linear(256, 256, bias=False)
    if hides_output:
        network.register_forward_hook(lambda _, __, output: SimpleNamespace(value=output))
    if way == "ddp":
        model = ps.DistributedDataParallel(network, compression=compression)
    elif way == "hook":
        ps.register_hook(model := nn.parallel.DistributedDataParallel(network), compression)
    else:
        wrap = ps.DistributedOptimizer if way == "optimizer" else functools.partial(ps.CrossBarrier, network)
        wrap(optim.SGD(network.parameters()), compression=compression)
    for number in range(passes):
        output = model(torch.eye(256))
        (getattr(output, "value", output).T * batch(number, None, 256, 256)).sum().backward()
    exact = sum(batch(number, rank, 256, 256) for number in range(passes) for rank in range(SIZE)) / SIZE
    assert_same_on_all_ranks([network.weight.grad])
    return float((network.weight.grad - exact).norm() / exact.norm())


def check_64_passes_without_no_sync_err_as_much_as_one():
    for way, options in [("ddp", [True]), *((way, []) for way in ("ddp", "hook", "optimizer", "cross barrier"))]:
        one, many = (accumulated(way, "rotate", passes, *options) for passes in (1, 64))
        print(f"{way}: the error is {one:.3f} after one pass, and {many:.3f} after 64")
        assert many == pytest.approx(one, rel=0.1, abs=1e-6) and (one > 0.3) == (ps.local_size() < SIZE), way


def check_register_hook_divides_as_join_was_told():
    model, seen = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False)), []
    ps.register_hook(model)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + RANK):
            model.zero_grad()
            model(torch.ones(1)).backward()
            seen.append(model.module.weight.grad.item())
    assert seen == pytest.approx([1] * (1 + RANK))


def check_a_backward_pass_that_raises_leaves_nothing_behind():
    def scenario(setting, passes, clear):
        model = Layers()
        optimizer = setting.wrap(model, sgd(model.parameters()), backward_passes_per_step=passes)
        for step in range(3):
            for _ in range(passes - 1):
                setting.loss(model, 70).backward()
            if step == 1:
                with failing_backward(model.layers[0]):
                    setting.loss(model, 77).backward()
                clear(model, optimizer)
                for _ in range(passes - 1):
                    setting.loss(model, 70, lambda step, rank: model(batch(step, rank), (0,))).backward()
            setting.loss(model, step, lambda step, rank: model(batch(step, rank), range(4 - step % 2))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
        return copy.deepcopy(model.state_dict())

    def fill_with_zeros(model, _):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()

    clearings = [lambda model, _: model.zero_grad(), lambda _, optimizer: optimizer.zero_grad()]
    for case in (*itertools.product((1, 2), clearings), (1, fill_with_zeros)):
        compared(lambda setting, case=case: scenario(setting, *case))()


def check_a_gradient_that_is_assigned_after_backward():
    def assign(setting, model, step):
        model.layers[1].weight.grad = by_hand(setting, model.layers[1].weight, step)

    compared(edited(assign))()


def check_a_gradient_that_is_edited_behind_autograds_back():
    def add(setting, model, step):
        model.layers[2].bias.grad.data.add_(by_hand(setting, model.layers[2].bias, step))

    compared(edited(add))()


def check_a_gradient_that_one_rank_alone_assigns_to_an_unused_parameter():
    def assign(setting, model, step):
        if (gradient := by_hand(setting, model.layers[3].weight, step, [LAST])) is not None:
            model.layers[3].weight.grad = gradient

    scenario = edited(assign, forward=lambda model, x: model(x, (0, 1)))
    torch.testing.assert_close(scenario(Setting(ps.DistributedOptimizer)), scenario(Setting(None)))


def check_a_sparse_gradient_that_is_assigned():
    def assign(setting, model, step):
        rows = [torch.zeros(30, 8).index_fill_(0, torch.tensor([rank, 9]), step + 1.0) for rank in setting.ranks]
        model.table.weight.grad = (sum(rows) / len(rows)).to_sparse(1)

    compared(edited(assign, Lookup))()


def check_synchronize_averages_an_assigned_gradient_and_one_rank_may_call_it_again():
    for wrapper in (ps.DistributedOptimizer, ps.CrossBarrier):
        model = mlp()
        optimizer = Setting(wrapper).wrap(model, sgd(model.parameters()))
        loss_of(model(batch(0))).backward()
        model[0].bias.grad = torch.full((8,), float(RANK))
        optimizer.synchronize()
        assert model[0].bias.grad.tolist() == [LAST / 2] * 8
        optimizer.step()
        for step in range(2):
            optimizer.zero_grad()
            loss_of(model(batch(step))).backward()
            if RANK == 0:
                optimizer.synchronize()
            optimizer.step()
        assert_same_on_all_ranks(model.parameters())


def check_cross_barrier_refuses_an_edit_that_the_others_have_not_waited_for():
    model = mlp()
    optimizer = ps.CrossBarrier(model, sgd(model.parameters()))
    loss_of(model(batch(0))).backward()
    if RANK == 0:
        model[0].bias.grad += 1
    refused = pytest.raises(PsrtError, match="while other ranks did not")
    with refused if RANK == 0 and SIZE > 1 else contextlib.nullcontext():
        optimizer.step()


@compared
def check_a_parameter_that_two_optimizers_hold(setting):
    model = mlp()
    first, second = (setting.wrap(model, optim.SGD(layers.parameters(), 0.1)) for layers in (model[:3], model[2:]))
    for step in range(3):
        model.zero_grad()
        setting.loss(model, step).backward()
        model[2].bias.grad = by_hand(setting, model[2].bias, step)
        first.step()
    setting.train(model, first, second)
    return copy.deepcopy(model.state_dict())


def check_an_optimizer_averages_what_ddp_has_not():
    """Under no_sync(), and once the wrapper is gone."""
    network, reference = mlp(), mlp()
    model = ps.DistributedDataParallel(network)
    optimizer, setting = ps.DistributedOptimizer(sgd(network.parameters())), Setting(ps.DistributedOptimizer)
    plain = sgd(reference.parameters())
    with model.no_sync():
        setting.train(model, optimizer)
    del model
    setting.train(network, optimizer)
    expected = [Setting(None).train(reference, plain) for _ in range(2)][1]
    torch.testing.assert_close(network.state_dict(), expected)


@compared
def check_clipping_after_a_compiled_backward_pass(setting):
    model = mlp()
    optimizer = setting.wrap(model, sgd(model.parameters()))
    for step in range(3):
        optimizer.zero_grad()
        loss = setting.loss(model, step)
        with torch._dynamo.config.patch(compiled_autograd=True):
            torch.compile(lambda loss: loss.backward(), backend="eager")(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
    return copy.deepcopy(model.state_dict())


@compared
def check_assigned_gradients_that_overflow_on_one_rank_before_unscaling(setting):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=16.0)
    optimizer = setting.wrap(model, sgd(model.parameters()))
    for step in range(3):
        loss = scaler.scale(setting.loss(model, step) * (torch.inf if step == 1 and LAST in setting.ranks else 1))
        for parameter, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
            parameter.grad = gradient
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    return copy.deepcopy(model.state_dict())


@compared
def check_a_models_own_zero_grad_starts_the_passes_again(setting):
    """As when a generator's backward pass has run through the discriminator."""
    model = mlp()
    optimizer = setting.wrap(model, sgd(model.parameters()), backward_passes_per_step=2)
    for step in range(3):
        model.zero_grad()
        setting.loss(model, step).backward(), setting.loss(model, 10 + step).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()
        setting.loss(model, 20 + step).backward()
    return copy.deepcopy(model.state_dict())


def check_a_compiled_step_and_a_frozen_weight_that_wraps_other_tensors():
    def trained(setting):
        model = mlp()
        wrapping = nn.Parameter(TwoTensor(torch.ones(3), torch.ones(3)), requires_grad=False)
        optimizer = setting.wrap(model, sgd([*model.parameters(), wrapping]))
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        return setting.train(model, SimpleNamespace(zero_grad=optimizer.zero_grad, step=step))

    torch.testing.assert_close(trained(Setting(ps.DistributedOptimizer)), trained(Setting(None)))


def check_a_state_dict_that_one_rank_keeps_does_not_keep_its_wrapper():
    model = ps.DistributedDataParallel(network := mlp(), compression="onebit")
    loss_of(model(batch(0))).backward()
    kept = model.state_dict() if RANK == 0 else {}
    del model
    optimizer = ps.DistributedOptimizer(sgd(network.parameters()))
    optimizer.zero_grad()
    loss_of(network(batch(1))).backward()
    assert_same_on_all_ranks(parameter.grad for parameter in network.parameters())
    assert RANK or len(kept) == 6


def shuffled(model, seed):
    parameters = list(model.parameters())
    random.Random(seed).shuffle(parameters)
    return parameters


@compared
def check_ranks_list_their_parameters_in_different_orders(setting):
    model = Layers()
    model.layers[1].requires_grad_(False)
    optimizer = optim.AdamW(shuffled(model, RANK), 0.01, weight_decay=0.5)
    setting.wrap(model, optimizer, named_parameters=model.named_parameters())
    trained = setting.train(model, optimizer)
    assert torch.equal(trained["layers.1.weight"], Layers().layers[1].weight)
    return trained


def check_paces_match_parameters_by_name():
    for pace in (ps.FirstK(SIZE), ps.LocalSteps(2)):
        results = []
        for seed in (0, 1 + RANK):
            model = Layers()
            optimizer = optim.AdamW(shuffled(model, seed), 0.01, weight_decay=0.5)
            ps.DistributedOptimizer(optimizer, model.named_parameters(), pace=pace)
            Setting(ps.DistributedOptimizer).train(model, optimizer, forward=lambda s, _, m=model: m(batch(s), (0, 2)))
            optimizer.finish()
            results.append(model.state_dict())
        torch.testing.assert_close(*results, rtol=0, atol=0)


def check_an_optimizers_state_is_loaded_and_broadcast_by_name():
    def wrapped(seed, **options):
        model = Layers()
        named, nameless = dict(model.named_parameters()), [torch.ones(1, requires_grad=True)]
        groups = [{"params": shuffled(model.layers[:2], seed)}, {"params": shuffled(model.layers[2:], seed), "lr": 0.1}]
        kind = optim.SGD if options else optim.Adam  # between local steps, Adam's state would be each rank's own
        optimizer = kind([*groups[:: -1 if seed % 2 else 1], {"params": nameless}], 0.01)
        return model, ps.DistributedOptimizer(optimizer, named, **options)

    train = Setting(ps.DistributedOptimizer).train
    for options in ({}, {"pace": ps.LocalSteps(2)}):
        model, optimizer = wrapped(0, **options)
        train(model, optimizer)
        torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
        twin, resumed = wrapped(1 + RANK, **options)
        weights, state = torch.load(io.BytesIO(file.getvalue()))
        twin.load_state_dict(weights)
        if RANK == 0:
            resumed.load_state_dict(state)
        ps.broadcast_optimizer_state(resumed, 0)
        torch.testing.assert_close(train(twin, resumed), train(model, optimizer), rtol=0, atol=0)
        if options:
            optimizer.finish(), resumed.finish()


def check_a_planted_divergence_is_reported_with_its_name_and_rank():
    for attach in ("ddp", "optimizer", "cross barrier"):
        model = network = Layers()
        optimizer = sgd(network.parameters())
        if attach == "ddp":
            model = ps.DistributedDataParallel(network)
        else:
            wrapper = ps.DistributedOptimizer if attach == "optimizer" else ps.CrossBarrier
            Setting(wrapper).wrap(network, optimizer, named_parameters=network.named_parameters())
        with logged() as lines:
            Setting(ps.DistributedOptimizer).train(model, optimizer, steps=3)
            assert not [line for line in lines if "differ" in line]
            if RANK == LAST:
                weight = network.layers[2].weight.data
                weight[3, 4] += 1e-5
            Setting(ps.DistributedOptimizer).train(model, optimizer, steps=2)
        reports = [line for line in lines if "the replicas differ" in line]
        assert len(reports) == (RANK == 0 and SIZE > 1), (attach, lines)
        others = "rank 0" if SIZE == 2 else "ranks 0, 1"
        # One step has passed, and it has moved all replicas alike.
        assert all(f"first in 'layers.2.weight': {others} against rank {LAST}." in line for line in reports), reports


def check_sync_batch_norm_without_any_sample():
    norm = ps.SyncBatchNorm(3)
    norm(batch(0, None, 4, 3))
    before = copy.deepcopy(norm.state_dict())
    norm(torch.empty(0, 3, requires_grad=True)).sum().backward()
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)
    assert not norm.weight.grad.any()


def check_a_name_with_a_surrogate_is_summed():
    for name, spec in (("file \udcff", "none"), ("file \udcfe", "onebit")):
        total = ps.push_pull(torch.ones(200, 100), average=False, name=name, compression=spec)
        assert torch.equal(total, torch.full_like(total, SIZE))


def check_a_joined_rank_is_stood_in_for_with_codecs_of_several_rounds():
    for spec in ("thc", "powersgd", "dgc:clip=1000.0,warmup=0,momentum=0,ratio=1"):
        values = torch.outer(torch.linspace(-1, 1, 200), torch.linspace(1, 2, 100))
        if RANK != LAST or SIZE == 1:
            for _ in range(2):
                total = ps.push_pull(values, average=False, name=f"joined {spec}", compression=spec)
                expected = values * max(1, LAST)
                assert abs((total * expected).sum() / expected.square().sum() - 1) < 0.05, spec
        ps.join()


def check_unused_rows_of_a_position_table_stay_put():
    for wrapper in ("ddp", "optimizer"):
        model = network = nn.Module()
        network.positions = nn.Parameter(torch.zeros(1, 512, 48))
        network.forward = lambda x, network=network: network.positions[:, :37] + x
        optimizer = optim.Adam(network.parameters(), 0.01)
        if wrapper == "ddp":
            model = ps.DistributedDataParallel(network, compression="rotate")
        else:
            ps.DistributedOptimizer(optimizer, compression="rotate")
        for step in range(5):
            optimizer.zero_grad()
            loss_of(model(batch(step, None, 2, 37, 48))).backward()
            optimizer.step()
        assert network.positions[:, :37].all() and not network.positions[:, 37:].any()


if __name__ == "__main__":
    run_checks(globals(), RANK)
