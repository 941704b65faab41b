"""What training loops do. Each habit takes a way to wrap a model and a shared folder, and returns the models,
or how far it moved their weights.

As a script it runs those that are named, and saves how far each moved the weights. It must work on stock torch.
"""

import copy
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from wrappings import DDP, HSDP, Net, ddp, ddp_with_views, fsdp, hsdp, hsdp_with_a_list, mesh, weights, without_sync

CASES, RESUMING = {}, []


def habit(wrappings, resumes=False):
    def add(function):
        for wrap in wrappings:
            CASES[name := f"{function.__name__}-{wrap.__name__}"] = function, wrap
            RESUMING.extend([name] * resumes)
        return function

    return add


def loss(model, number):
    """All batches pull one way, so that the steps do not cancel."""
    x = torch.randn(32, 128, generator=torch.Generator().manual_seed(100 * number + dist.get_rank()))
    return (model(x) - x).square().mean()


def sgd(model, kind=torch.optim.SGD):
    return kind(model.parameters(), 0.05, momentum=0.5)


def started(wrap, kind=torch.optim.SGD):
    return (model := wrap(Net())), sgd(model, kind)


def train(model, optimizer, steps=range(3)):
    for step in steps:
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@habit([ddp])
def one_step(wrap, folder):
    return train(*started(wrap), range(1))


@habit([*DDP, *HSDP, fsdp])
def plain(wrap, folder):
    return train(*started(wrap))


def accumulating(wrap, between=lambda model, number: None, passes=12):
    model, optimizer = started(wrap)
    for step in range(2):
        for number in range(passes):
            (loss(model, passes * step + number) / passes).backward()
            between(model, number)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return model


@habit([*DDP, *HSDP, fsdp])
def accumulates_without_no_sync(wrap, folder):
    return accumulating(wrap)


@habit([ddp])
def accumulates_with_a_layer_outside_forward(wrap, folder):
    (net := Net()).last = torch.nn.Linear(128, 128, bias=False)
    start, model = weights(net), wrap(net)
    for number in range(24):
        (loss(lambda x: net.last(model(x)), number) / 24).backward()
    sgd(model).step()
    return weights(model) - start


@habit([ddp])
def penalises_gradients_and_overflows_once(wrap, folder):
    (model, optimizer), scaler = started(wrap), torch.amp.GradScaler("cpu")
    for step in range(5):
        value = loss(model, step) * (float("inf") if step == 1 else 1)
        torch.autograd.grad(value, model.module.head.bias, retain_graph=True)
        optimizer.zero_grad(set_to_none=False)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


@habit([hsdp, fsdp])
def watches_a_gradient_on_one_rank(wrap, folder):
    (model, optimizer), seen = started(wrap), []
    for step, parameter in enumerate((model.first.weight, model.head.weight)):
        if dist.get_rank() == 0:
            parameter.register_post_accumulate_grad_hook(lambda p: seen.append((p, p.grad.to_local().clone())))
        loss(model, step).backward()
        assert all(torch.equal(p.grad.to_local(), gradient) for p, gradient in seen)
        assert len(seen) == (1 + step) * (dist.get_rank() == 0)
        optimizer.step(), optimizer.zero_grad(), seen.clear()
    return model


@habit([ddp, hsdp, fsdp])
def scales_gradients_after_every_pass(wrap, folder):
    return accumulating(wrap, lambda model, _: [p.grad.data.mul_(0.95) for p in model.parameters()])


@habit([ddp, ddp_with_views])
def edits_gradients_on_one_rank(wrap, folder):
    def edit(model, number):
        if dist.get_rank() == 1 and number < 11:
            model.zero_grad() if number == 7 else model.module.head.weight.grad.mul_(1.1)

    return accumulating(wrap, edit)


@habit([ddp, ddp_with_views, hsdp, fsdp])
def syncs_every_other_pass(wrap, folder):
    model, optimizer = started(wrap)
    for number in range(12):
        with without_sync(model):
            (loss(model, 2 * number) / 12).backward()
        (loss(model, 2 * number + 1) / 12).backward()
    optimizer.step()
    return model


@habit([ddp, ddp_with_views, hsdp, fsdp])
def clears_between_forward_and_backward(wrap, folder):
    model, optimizer = started(wrap)
    for step in range(4):
        value = loss(model, step)
        optimizer.zero_grad(set_to_none=step % 2 == 0)
        value.backward()
        optimizer.step()
    return model


@habit([ddp, hsdp, fsdp])
def skips_a_step_that_overflows(wrap, folder):
    (model, optimizer), scaler = started(wrap), torch.amp.GradScaler("cpu", growth_interval=2)
    for step in range(4):
        for number in range(2):
            factor = float("inf") if (step, number, dist.get_rank()) == (1, 0, 3) else 1
            scaler.scale(loss(model, 2 * step + number) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@habit([ddp, hsdp_with_a_list, fsdp])
def recomputes_activations(wrap, folder):
    net = Net()
    net.run = lambda layer, x: checkpoint(layer, x, use_reentrant=False)
    return train(model := wrap(net), sgd(model))


@habit([ddp])
def joins_with_uneven_batches(wrap, folder):
    model, optimizer = started(wrap)
    with model.join(divide_by_initial_world_size=False):
        for number in range(3 * dist.get_rank()):
            loss(model, number).backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
    return model


@habit([ddp, hsdp])
def runs_the_second_model_first_on_one_replica(wrap, folder):
    models = [wrap(Net(0)), wrap(Net(1))]
    if dist.get_rank() < 2:
        models[1](torch.ones(1, 128))
        getattr(models[1], "reshard", bool)()
    optimizers = list(map(sgd, models))
    for step in range(2):
        for number, pair in enumerate(zip(models, optimizers, strict=True)):
            train(*pair, [10 * number + step])
    return models


@habit([ddp])
def keeps_a_copy_on_one_rank(wrap, folder):
    model, optimizer = started(wrap)
    if dist.get_rank() == 0:
        average = copy.deepcopy(model)
        average(torch.ones(1, 128))
    train(model, optimizer)
    if dist.get_rank() == 0:
        torch.save(model, folder / "whole.pt")
    return model


@habit([fsdp])
def evaluates_an_average_and_a_frozen_reference(wrap, folder):
    (model, optimizer), reference = started(wrap), wrap(Net().requires_grad_(False))
    average = [parameter.detach().clone() for parameter in model.parameters()]
    for step in range(2):
        train(model, optimizer, [step])
        own = [parameter.detach().clone() for parameter in model.parameters()]
        with torch.no_grad():
            for parameter, value in zip(model.parameters(), average, strict=True):
                parameter.data.copy_(value)
            assert loss(model, 9) == loss(reference, 9)
            for parameter, value in zip(model.parameters(), own, strict=True):
                parameter.data.copy_(value)
    return model


@habit([ddp])
def shards_its_optimizer(wrap, folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def kind(parameters, rate, momentum):
        return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=rate, momentum=momentum)

    def save(model, optimizer):
        optimizer.consolidate_state_dict()
        on_rank_0(lambda: torch.save(state_of(model, optimizer), folder / "state.pt"))()

    return resumed(wrap, save, loader_of(folder / "state.pt"), kind)


def step_in_backward(model):
    optimizers = {parameter: torch.optim.SGD([parameter], 0.05) for parameter in model.parameters()}

    def step(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad(set_to_none=False)

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step)
    for number in range(3):
        loss(model, number).backward()
    return model


@habit([hsdp, fsdp])
def steps_in_backward(wrap, folder):
    return step_in_backward(wrap(Net()))


@habit([hsdp])
def begins_to_step_in_backward(wrap, folder):
    return step_in_backward(train(*started(wrap)))


@habit([ddp])
def registers_a_comm_hook_late(wrap, folder):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    (model, optimizer), calls = started(wrap), []
    train(model, optimizer)
    model.register_comm_hook(None, lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket))
    train(model, optimizer)
    assert calls
    return model


@habit([ddp])
def waits_for_all_its_children(wrap, folder):
    model = train(*started(wrap))
    list(torch.utils.data.DataLoader(range(4), num_workers=1))
    assert not any(path.read_text() for path in Path("/proc/self/task").glob("*/children"))
    return model


def assert_resumed(got, expected):
    """Gloo's order of addition follows DDP's buckets, which a new wrapper lays out afresh."""
    torch.testing.assert_close(got, expected, rtol=0, atol=float(os.environ["RESUME_TOLERANCE"]))


def resumed(wrap, save, load, kind=torch.optim.SGD):
    """`save` may return what to call once training has gone on."""
    model, optimizer = started(wrap, kind)
    train(model, optimizer)
    finish = save(model, optimizer)
    expected = weights(train(model, optimizer, range(3, 6)))
    if finish:
        finish()
    dist.barrier()
    load(*(pair := started(wrap, kind)))
    assert_resumed(weights(train(*pair, range(3, 6))), expected)
    return pair[0]


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def loader_of(path):
    def load(model, optimizer):
        saved = torch.load(path)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    return load


def on_rank_0(save):
    return lambda *pair: save(*pair) if dist.get_rank() == 0 else None


@habit([ddp], resumes=True)
def saves_in_a_thread_while_training_goes_on(wrap, folder):
    def save(model, optimizer):
        state = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state_of(model, optimizer))
        thread = threading.Thread(target=torch.save, args=[state, folder / "state.pt"])
        return lambda: (thread.start(), thread.join())

    return resumed(wrap, on_rank_0(save), loader_of(folder / "state.pt"))


@habit([ddp], resumes=True)
def saves_in_a_forked_helper(wrap, folder):
    def save(model, optimizer):
        arguments = state_of(model, optimizer), folder / "state.pt"
        (helper := multiprocessing.get_context("fork").Process(target=torch.save, args=arguments)).start()
        return helper.join

    return resumed(wrap, on_rank_0(save), loader_of(folder / "state.pt"))


@habit([ddp], resumes=True)
def broadcasts_its_optimizers_state(wrap, folder):
    model, optimizer = started(wrap)
    train(model, optimizer)
    dist.broadcast_object_list(states := [optimizer.state_dict() if dist.get_rank() == 0 else None])
    optimizer.load_state_dict(states[0])
    assert_resumed(weights(train(model, optimizer, range(3, 6))), weights(train(*started(wrap), range(6))))
    return model


class OwnLoading(torch.optim.SGD):
    def load_state_dict(self, state):
        for number, parameter in enumerate(self.param_groups[0]["params"]):
            self.state[parameter] = state["state"][number]


@habit([ddp], resumes=True)
def has_an_optimizer_that_loads_by_itself(wrap, folder):
    save = on_rank_0(lambda *pair: torch.save(state_of(*pair), folder / "state.pt"))
    return resumed(wrap, save, loader_of(folder / "state.pt"), OwnLoading)


@habit([ddp], resumes=True)
def saves_again_before_its_first_step(wrap, folder):
    def load(model, optimizer):
        loader_of(folder / "first.pt")(*(between := started(wrap)))
        on_rank_0(lambda *pair: torch.save(state_of(*pair), folder / "second.pt"))(*between)
        dist.barrier()
        loader_of(folder / "second.pt")(model, optimizer)

    return resumed(wrap, on_rank_0(lambda *pair: torch.save(state_of(*pair), folder / "first.pt")), load)


@habit([fsdp])
@habit([ddp, hsdp_with_a_list], resumes=True)
def uses_distributed_checkpoints(wrap, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

    options = StateDictOptions(flatten_optimizer_state_dict=True)

    def save(*pair):
        return dcp.async_save(list_of(*pair), checkpoint_id=folder, process_group=dist.new_group()).result

    def list_of(*pair):
        return dict(zip("mo", get_state_dict(*pair, options=options), strict=True))

    def load(*pair):
        dcp.load(state := list_of(*pair), checkpoint_id=folder)
        set_state_dict(*pair, model_state_dict=state["m"], optim_state_dict=state["o"], options=options)

    return resumed(wrap, save, load)


@habit([hsdp], resumes=True)
def loads_a_full_state_on_rank_0_alone(wrap, folder):
    from torch.distributed.checkpoint import state_dict as helpers

    options = helpers.StateDictOptions(full_state_dict=True, cpu_offload=True, broadcast_from_rank0=True)

    def save(*pair):
        state = helpers.get_state_dict(*pair, options=options)
        on_rank_0(torch.save)(state, folder / "state.pt")

    def load(model, optimizer):
        of_model, of_optimizer = torch.load(folder / "state.pt") if dist.get_rank() == 0 else ({}, None)
        helpers.set_model_state_dict(model, of_model, options=options)
        helpers.set_optimizer_state_dict(model, optimizer, of_optimizer, options=options)

    return resumed(wrap, save, load)


@habit([hsdp])
def saves_on_one_replica_before_and_after_training(wrap, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = started(wrap)
    for name in ("before", "after"):
        if dist.get_rank() < 2:
            state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
            dcp.save(state, checkpoint_id=folder / name, process_group=mesh().get_group("shard"))
        dist.barrier()
        train(model, optimizer, range(2))
    return model


@habit([ddp], resumes=True)
def saves_in_a_signal_handler_during_backward(wrap, folder):
    model, optimizer = started(wrap)
    train(model, optimizer)
    if dist.get_rank() == 0:
        signal.signal(signal.SIGUSR1, lambda *_: torch.save(state_of(model, optimizer), folder / "state.pt"))
        hook = model.module.first.weight.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
    train(model, optimizer, [3])
    if dist.get_rank() == 0:
        hook.remove()
    dist.barrier()
    loader_of(folder / "state.pt")(*(pair := started(wrap)))
    assert_resumed(weights(train(*pair, [3])), weights(model))
    return model


def main():
    dist.init_process_group("gloo")
    root, rank = Path(sys.argv[1]), dist.get_rank()
    mesh()
    for name in sys.argv[2:]:
        function, wrap = CASES[name]
        (folder := root / name).mkdir(parents=True, exist_ok=True)
        if rank == 0:
            print(f"case {name}", file=sys.stderr, flush=True)
        faulthandler.dump_traceback_later(60, exit=True)
        try:
            if not isinstance(outcome := function(wrap, folder), torch.Tensor):
                models = enumerate(outcome if isinstance(outcome, list) else [outcome])
                outcome = torch.cat([weights(model) - weights(Net(seed)) for seed, model in models])
        except Exception:
            outcome = traceback.format_exc()
        torch.save(outcome, root / f"{name}.{rank}")
        dist.barrier()
    faulthandler.cancel_dump_traceback_later()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
