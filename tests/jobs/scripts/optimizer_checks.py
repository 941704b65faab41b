"""DistributedOptimizer and CrossBarrier, against one process that trains on every rank's batches."""

import copy
import functools
import pickle
import time
import warnings

import pytest
import torch
from checks import run_checks
from models import Doubling, Layers, Lookup, assert_same_on_all_ranks, batch, loss_of, mlp
from torch import nn, optim

import psrt.torch as ps

ps.init()
RANK, SIZE = ps.rank(), ps.size()


class Setting:
    def __init__(self, wrapper):
        self.wrapper, self.ranks = wrapper, [RANK] if wrapper else range(SIZE)

    def wrap(self, model, optimizer, **options):
        if self.wrapper is ps.CrossBarrier:
            return ps.CrossBarrier(model, optimizer, **options)
        return self.wrapper(optimizer, **options) if self.wrapper else optimizer

    def loss(self, model, step, forward=None):
        outputs = [forward(step, rank) if forward else model(batch(step, rank)) for rank in self.ranks]
        return sum(map(loss_of, outputs)) / len(outputs)

    def train(self, model, *optimizers, steps=4, forward=None, after_step=lambda: None, **zeroing):
        for step in range(steps):
            for optimizer in optimizers:
                optimizer.zero_grad(**zeroing)
            self.loss(model, step, forward).backward()
            for optimizer in optimizers:
                optimizer.step()
            after_step()
        return copy.deepcopy(model.state_dict())


def compared(scenario):
    def check():
        plain = scenario(Setting(ps.DistributedOptimizer))
        torch.testing.assert_close(plain, scenario(Setting(None)), rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(scenario(Setting(ps.CrossBarrier)), plain, rtol=0, atol=0)

    return check


def sgd(parameters):
    return optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.01)


@compared
def check_optimizer_of_any_class(setting):
    results = []
    for kind in (optim.Adam, optim.NAdam, optim.RMSprop, optim.Adagrad, functools.partial(optim.AdamW, fused=True)):
        model = mlp()
        optimizer = kind(model.parameters(), 0.01)
        plain_class = type(optimizer)
        assert isinstance(setting.wrap(model, optimizer), plain_class)
        results.append((setting.train(model, optimizer), optimizer.state_dict()["state"]))
    return results


@compared
def check_optimizer_clipping_and_grad_scaler_need_no_recipe(setting):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=16.0)
    optimizer = setting.wrap(model, sgd(model.parameters()))
    for step in range(4):
        optimizer.zero_grad()
        overflows = step == 1 and 0 in setting.ranks
        scaler.scale(setting.loss(model, step) * (torch.inf if overflows else 1)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 8
    return model.state_dict()


@compared
def check_optimizer_accumulates_with_a_grad_scaler(setting):
    results = []
    for fused in (False, True):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=16.0)
        optimizer = optim.SGD(model.parameters(), 0.1, fused=fused)
        setting.wrap(model, optimizer, backward_passes_per_step=3)
        for step, passes in enumerate([3, 3, 2, 3]):  # an epoch's last step may be short of passes
            for index in range(passes):
                scaler.scale(setting.loss(model, 10 * step + index)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
        results.append(model.state_dict())
    return results


def check_optimizer_skips_a_short_step_everywhere_if_one_rank_overflows():
    for wrapper in (ps.DistributedOptimizer, ps.CrossBarrier):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=16.0)
        optimizer = Setting(wrapper).wrap(model, sgd(model.parameters()), backward_passes_per_step=2)
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model(batch(0))) * (torch.inf if RANK == 0 else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 8
        torch.testing.assert_close(model.state_dict(), mlp().state_dict())


@compared
def check_optimizer_keeps_and_loads_state(setting):
    model = mlp()
    optimizer = optim.Adam(model.parameters(), 0.01)
    Setting(None).train(model, optimizer, steps=2)
    setting.train(model, setting.wrap(model, optimizer))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert type(pickle.loads(pickle.dumps(optimizer))) is type(copy.deepcopy(optimizer)) is optim.Adam
    return setting.train(model, optimizer)


@compared
def check_optimizer_schedulers_made_before_or_after(setting):
    results = []
    for before in (True, False):
        model = mlp()
        optimizer = sgd(model.parameters())
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            if not before:
                setting.wrap(model, optimizer)
            scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=8)
            if before:
                setting.wrap(model, optimizer)
            results.append(setting.train(model, optimizer, after_step=scheduler.step))
    return results


@compared
def check_optimizer_step_hooks_run_once_a_step(setting):
    model, calls = mlp(), []
    optimizer = sgd(model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))
    setting.wrap(model, optimizer).register_step_post_hook(lambda *_: calls.append(2))
    setting.train(model, optimizer)
    return calls


@compared
def check_optimizer_closures(setting):
    results = []
    for make in (sgd, functools.partial(optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe")):
        model = mlp()
        optimizer = setting.wrap(model, make(model.parameters()))

        def closure(model=model, optimizer=optimizer):
            optimizer.zero_grad()
            loss = setting.loss(model, 0)
            loss.backward()
            return loss

        optimizer.step(closure), optimizer.step(closure=closure)
        results.append(model.state_dict())
    return results


@compared
def check_optimizer_later_groups_and_frozen_parameters(setting):
    model = mlp()
    model[0].requires_grad_(False)
    optimizer = setting.wrap(model, sgd(model[:3].parameters()))
    setting.train(model, optimizer, after_step=model[4].zero_grad)
    optimizer.add_param_group({"params": model[4].parameters(), "lr": 0.3})
    model[0].requires_grad_(True), model[2].requires_grad_(False)
    return setting.train(model, optimizer)


@compared
def check_optimizer_tied_and_checkpointed_parameters(setting):
    results = []
    for reentrant in (None, False, True):
        model = Layers(reentrant)
        model.layers[3].weight = model.layers[0].weight
        results.append(setting.train(model, setting.wrap(model, sgd(model.parameters()))))
    return results


@compared
def check_optimizer_skipped_layers(setting):
    results = []
    for to_none in (True, False):
        model = Layers()

        def forward(step, rank, model=model):
            return model(batch(step, rank), [[0, 1], [2], [1, 0], [0]][(step + rank) % 4])

        optimizer = setting.wrap(model, sgd(model.parameters()))
        results.append(setting.train(model, optimizer, forward=forward, set_to_none=to_none))
        assert model.layers[3].weight.grad is None
    return results


@compared
def check_optimizer_sparse_gradients_and_several_at_once(setting):
    model = Lookup()
    optimizers = optim.SparseAdam(model.table.parameters(), 0.01), sgd(model.head.parameters())
    return setting.train(model, *(setting.wrap(model, optimizer) for optimizer in optimizers))


@compared
def check_optimizer_that_some_ranks_backward_never_reaches(setting):
    model = Layers()
    optimizers = [setting.wrap(model, sgd(layer.parameters())) for layer in model.layers[:2]]
    return setting.train(
        model, *optimizers, forward=lambda step, rank: model(batch(step, rank), [0, 1][: 1 + (step + rank) % 2])
    )


@compared
def check_optimizer_adversaries(setting):
    generator, critic = Layers(), mlp()
    both = nn.Sequential(generator, critic)
    optimizers = [setting.wrap(model, sgd(model.parameters())) for model in both]
    for step in range(6):
        optimizers[step % 2].zero_grad()
        ((-1) ** step * setting.loss(both, step)).backward()
        optimizers[step % 2].step()
    return both.state_dict()


@compared
def check_optimizer_two_backward_passes_after_their_forward_passes(setting):
    model = Layers()
    optimizer = setting.wrap(model, sgd(model.parameters()))
    for step in range(3):
        model.zero_grad()
        routes = [0, 1], [1, 2]
        for loss in [
            setting.loss(model, step, lambda s, r, route=route: model(batch(s, r), route)) for route in routes
        ]:
            loss.backward()
        optimizer.step()
    return model.state_dict()


@compared
def check_optimizer_parameters_used_outside_their_modules(setting):
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)  # attention reads its projection's weights directly
    optimizer, copies = setting.wrap(model, sgd(model.parameters())), []

    def forward(step, rank):
        return model.linear2.weight[:, 0] * model(batch(step, rank))

    setting.train(model, optimizer, forward=forward)
    setting.train(model, optimizer, after_step=lambda: copies.append(copy.deepcopy(model)))
    assert {type(parameter) for parameter in copies[-1].parameters()} == {nn.Parameter}
    return [twin.state_dict() for twin in copies]


@compared
def check_optimizer_with_a_compiled_model(setting):
    torch.compiler.reset()
    model = mlp()
    optimizer = setting.wrap(model, sgd(model.parameters()))
    setting.train(torch.compile(model, backend="aot_eager") if setting.wrapper else model, optimizer)
    return model.state_dict()


@compared
def check_optimizer_takes_a_users_compressor(setting):
    model, calls = mlp(), Doubling.calls
    weights = setting.train(model, setting.wrap(model, sgd(model.parameters()), compression=Doubling))
    assert not setting.wrapper or Doubling.calls == calls + 4 * 6
    return weights


def check_optimizer_sends_each_gradient_once():
    model = mlp(width=200)
    optimizer = ps.DistributedOptimizer(sgd(model.parameters()), model.named_parameters(), backward_passes_per_step=2)
    before = ps.stats()
    for index in range(2):
        loss_of(model(batch(index))).backward()
    optimizer.synchronize()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    spent = ps.stats() - before
    assert spent.steps == 1 and spent.dense_bytes_sent < 1.1 * sum(p.nbytes for p in model.parameters())


def check_optimizer_with_a_lossy_codec_keeps_replicas_identical():
    for wrapper in (ps.DistributedOptimizer, ps.CrossBarrier):
        model, setting = mlp(width=200), Setting(wrapper)
        optimizer = setting.wrap(model, sgd(model.parameters()), compression="topk")
        before = ps.stats()
        assert_same_on_all_ranks(setting.train(model, optimizer).values())
        spent = ps.stats() - before
        assert spent.bytes_sent <= spent.dense_bytes_sent / 2 or ps.local_size() > 1


def check_optimizer_refuses_bad_arguments():
    for call, words in [
        (lambda: ps.DistributedOptimizer(mlp()), "Optimizer"),
        (lambda: ps.DistributedOptimizer(sgd(mlp().parameters()), mlp().parameters()), "pairs"),
        (lambda: ps.DistributedOptimizer(sgd(mlp().parameters()), backward_passes_per_step=0), "at least 1"),
        (lambda: ps.DistributedOptimizer(ps.DistributedOptimizer(sgd(mlp().parameters()))), "already"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            call()


def check_cross_barrier_does_not_wait_at_the_step():
    model, start = mlp(), mlp()[0].weight
    memory = model[0].weight.detach()
    optimizer = ps.CrossBarrier(model, sgd(model.parameters()), num_steps=2)
    loss_of(model(batch(0))).backward()
    optimizer.step()
    assert torch.equal(memory, start)
    loss_of(model(batch(0))).backward()
    after_one = memory.clone()
    optimizer.step()
    assert not torch.equal(after_one, start) and not torch.equal(memory, after_one)


def check_join_adds_zeros_for_ranks_that_have_no_batches_left():
    for make, fewest in [(mlp, 1), (Lookup, 0)]:
        model, expected = make(), make()
        optimizer, plain = (
            ps.DistributedOptimizer(optim.SGD(model.parameters(), 0.1)),
            optim.SGD(expected.parameters(), 0.1),
        )
        Setting(ps.DistributedOptimizer).train(model, optimizer, steps=fewest + 2 * RANK)
        assert ps.join() == SIZE - 1
        ps.broadcast_parameters(model.state_dict(), SIZE - 1)
        for step in range(fewest + 2 * (SIZE - 1)):
            plain.zero_grad()
            active = [rank for rank in range(SIZE) if step < fewest + 2 * rank]
            (sum(loss_of(expected(batch(step, rank))) for rank in active) / SIZE).backward()
            plain.step()
        torch.testing.assert_close(model.state_dict(), expected.state_dict())


def check_training_goes_on_after_join_with_a_codec_and_unnamed_calls():
    model = nn.Sequential(mlp(width=200), ps.SyncBatchNorm(2))
    optimizer = ps.DistributedOptimizer(sgd(model.parameters()), compression="topk")
    for most in (0, SIZE - 1):
        Setting(ps.DistributedOptimizer).train(model, optimizer, steps=3 if most == RANK else 1)
        last = ps.join()
        assert last == most
        ps.broadcast_parameters(model.state_dict(), last)
        ps.broadcast_optimizer_state(optimizer, last)
    assert_same_on_all_ranks(Setting(ps.DistributedOptimizer).train(model, optimizer).values())


def check_allgather():
    parts = [torch.arange(3.0 * rank).view(rank, 3) for rank in range(SIZE)]
    own = parts[RANK].clone().requires_grad_()
    joined = ps.allgather(own, "rows")
    assert torch.equal(joined, torch.cat(parts))
    joined.square().sum().backward()
    assert torch.equal(own.grad, 2 * SIZE * parts[RANK])
    assert ps.allgather(torch.tensor(RANK == 0)).tolist() == [rank == 0 for rank in range(SIZE)]
    assert ps.allgather_object({RANK: "é" * RANK}) == [{rank: "é" * rank} for rank in range(SIZE)]


def check_sync_batch_norm_equals_batch_norm_on_all_batches():
    for options in ({}, {"momentum": None, "affine": False}, {"track_running_stats": False}):
        synced, plain = ps.SyncBatchNorm(3, **options), nn.BatchNorm1d(3, **options)
        for training in (True, True, False):
            inputs = [(5 + batch(0, rank, 2 + rank, 3, 4)).requires_grad_() for rank in range(SIZE)]
            own = inputs[RANK].detach().requires_grad_()
            output = synced.train(training)(own)
            if not training and not plain.track_running_stats:
                inputs = [inputs[RANK]] * SIZE
            expected = plain.train(training)(torch.cat(inputs)).split([len(x) for x in inputs])
            torch.testing.assert_close(output, expected[RANK])
            if training:
                output.pow(3).sum().backward(), torch.cat(expected).pow(3).sum().backward()
                torch.testing.assert_close(own.grad, inputs[RANK].grad, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(synced.state_dict(), plain.state_dict())


def check_get_pushpull_speed():
    ps.get_pushpull_speed()
    ps.push_pull(torch.ones(100_000))
    milliseconds, speed = ps.get_pushpull_speed()
    assert abs(milliseconds / 1000 - time.time()) < 60 and (speed > 0) == (ps.local_size() < SIZE)


def check_broadcast_object():
    for obj in (None, b"", "é", b"x" * 300_000, {"nested": [1.5]}):
        assert ps.broadcast_object(obj if RANK == SIZE - 1 else "other", SIZE - 1) == obj
    with pytest.raises((pickle.PicklingError, AttributeError), match=r"pickle|local object"):
        ps.broadcast_object(lambda: None)


def check_broadcast_optimizer_state_copies_the_roots_structure_and_never_steps():
    def adam(steps):
        model = mlp()
        optimizer = optim.Adam(model.parameters(), 0.01 * (1 + steps), foreach=None)
        Setting(None).train(model, optimizer, steps=steps)
        return model, optimizer

    for at_root, elsewhere in [(2, 0), (0, 2)]:
        model, optimizer = adam(at_root if RANK == 0 else elsewhere)
        weights, expected = copy.deepcopy(model.state_dict()), adam(at_root)[1].state_dict()
        ps.broadcast_optimizer_state(optimizer, 0)
        assert optimizer.state_dict()["param_groups"] == expected["param_groups"]
        torch.testing.assert_close((optimizer.state_dict()["state"], model.state_dict()), (expected["state"], weights))


if __name__ == "__main__":
    run_checks(globals(), RANK)
