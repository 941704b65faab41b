"""Each scenario runs under torch's DDP on Gloo and under psrt's, and must give the same result."""

import contextlib
import copy
import datetime
import functools
import io

import pytest
import torch
import torch.distributed as dist
from checks import run_checks
from models import Doubling, Layers, Lookup, assert_same_on_all_ranks, batch, loss_of, mlp
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

import psrt.torch as ps

ps.init()
RANK, SIZE = ps.rank(), ps.size()
GLOO = dist.new_group(backend="gloo", timeout=datetime.timedelta(seconds=60))
GlooDDP = functools.partial(nn.parallel.DistributedDataParallel, process_group=GLOO)


def compared(scenario):
    def check():
        expected = scenario(GlooDDP)
        torch.testing.assert_close(scenario(ps.DistributedDataParallel), expected, rtol=1e-5, atol=1e-6)

    return check


def train(model, steps=4, forward=None, **zeroing):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
    for step in range(steps):
        optimizer.zero_grad(**zeroing)
        loss_of(forward(step) if forward else model(batch(step))).backward()
        optimizer.step()
    return dict(model.state_dict())


@compared
def check_ddp_starts_from_rank_0s_weights(wrap):
    return train(wrap(mlp(RANK, width=200), bucket_cap_mb=0.01))


@compared
def check_ddp_no_sync(wrap):
    model = wrap(mlp())

    def forward(step):
        with model.no_sync():
            loss_of(model(batch(50 + step))).backward()
        return model(batch(step))

    return train(model, forward=forward)


@compared
def check_ddp_join(wrap):
    results = []
    for divide, fewest in [(True, 1), (False, 1), (False, 0)]:
        model = wrap(nn.Sequential(mlp(), nn.BatchNorm1d(2)))
        with model.join(divide_by_initial_world_size=divide):
            train(model, steps=fewest + 2 * RANK)
        results.append(train(model, steps=1))
    return results


def check_ddp_join_with_a_codec_and_ranks_that_have_no_batch():
    model = ps.DistributedDataParallel(mlp(width=200), compression="topk", bucket_cap_mb=0.01)
    before = ps.stats()
    with model.join():
        train(model, steps=0 if RANK else 4)
    train(model, steps=1)
    assert (ps.stats() - before).steps == 5
    assert_same_on_all_ranks(parameter.grad for parameter in model.parameters())


@compared
def check_ddp_join_with_unused_parameters_and_no_sync(wrap):
    model = wrap(Layers(), find_unused_parameters=True)

    def forward(step):
        with model.no_sync():
            loss_of(model(batch(50 + step), [0, 1])).backward()
        return model(batch(step), [0, 2])

    with model.join(divide_by_initial_world_size=False):
        return train(model, 1 + SIZE - RANK, forward)


@compared
def check_ddp_unused_parameters(wrap):
    model = wrap(Layers(), find_unused_parameters=True)
    weights = train(model, forward=lambda step: model(batch(step), [0, 1 + (step * RANK) % 2]))
    assert model.module.layers[3].weight.grad is None
    return weights


def check_ddp_names_unused_parameters_as_torch_does():
    model = ps.DistributedDataParallel(Layers())
    with pytest.raises(RuntimeError, match="find_unused_parameters"):
        train(model, forward=lambda step: model(batch(step), [0]))


@compared
def check_ddp_static_graph(wrap):
    model = wrap(Layers(reentrant=True), static_graph=True)
    return train(model, forward=lambda step: model(batch(step), [0, 1, 1, 2]))


@compared
def check_ddp_bucket_views(wrap):
    return [train(wrap(mlp(), gradient_as_bucket_view=True), set_to_none=to_none) for to_none in (True, False)]


@compared
def check_ddp_buffers(wrap):
    return [train(wrap(nn.Sequential(mlp(), nn.BatchNorm1d(2)), broadcast_buffers=on)) for on in (True, False)]


@compared
def check_ddp_sparse_embeddings(wrap):
    model = wrap(Lookup())
    weights = train(model)
    assert model.module.table.weight.grad.is_sparse
    return weights


@compared
def check_ddp_grad_scaler(wrap):
    model, scaler = wrap(mlp()), torch.amp.GradScaler("cpu", init_scale=16.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model(batch(step))) * (torch.inf if (step, RANK) == (1, 0) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 8
    return model.state_dict()


@compared
def check_ddp_compile(wrap):
    torch.compiler.reset()
    outside = torch.compile(wrap(mlp(width=600)), backend="aot_eager")
    return train(outside), train(wrap(torch.compile(mlp(), backend="aot_eager")))


def convolutions(memory_format=torch.channels_last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 48, 2), nn.Conv2d(48, 48, 3)).to(memory_format=memory_format)


@compared
def check_ddp_any_strides(wrap):
    results = []
    for views in (False, True):
        model, transposed = wrap(convolutions(), gradient_as_bucket_view=views), mlp()
        transposed[0].weight = nn.Parameter(transposed[0].weight.detach().t())
        transposed[2].weight = nn.Parameter(batch(0, 0, 8, 16)[:, ::2])
        results.append(train(model, forward=lambda step, model=model: model(batch(step, RANK, 2, 3, 5, 5))))
        results.append(train(wrap(transposed, gradient_as_bucket_view=views)))
    return results


def check_ddp_any_dtypes():
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.complex64):
        results = []
        gloo_lacks_it = dtype.is_complex and torch.__version__ < (2, 8)  # then torch's DDP runs on psrt's backend
        for wrap in (nn.parallel.DistributedDataParallel if gloo_lacks_it else GlooDDP, ps.DistributedDataParallel):
            torch.manual_seed(0)
            layers = nn.Sequential(nn.Linear(8, 8, dtype=dtype), nn.Linear(8, 3, dtype=dtype))
            model = wrap(layers)
            results.append(train(model, 3, lambda step, model=model, dtype=dtype: model(batch(step).to(dtype))))
        rounding = 4 * torch.finfo(dtype).eps
        torch.testing.assert_close(*results, rtol=rounding, atol=rounding)


def check_ddp_compresses_gradients_of_any_strides():
    def gradient(memory_format, compression):
        model = ps.DistributedDataParallel(convolutions(memory_format), compression=compression)
        loss_of(model(batch(0, RANK, 2, 3, 5, 5))).backward()
        return model.module[1].weight.grad

    class FirstChannel:
        compress = staticmethod(lambda t: (t[:, 0].clone(), t.shape) if t.dim() > 1 else (t, None))
        decompress = staticmethod(lambda t, shape: t[:, None].expand(shape) if shape else t)

    exact = gradient(torch.contiguous_format, "none")
    for codec in ("fp16", "rotate:bits=4"):
        lossy = gradient(torch.channels_last, codec)
        assert (lossy - exact).norm() < 0.3 * exact.norm()
        assert_same_on_all_ranks([lossy])
    torch.testing.assert_close(gradient(torch.channels_last, FirstChannel), exact[:, :1].expand_as(exact))


@compared
def check_ddp_several_models(wrap):
    first, second = wrap(Layers()), wrap(mlp())
    return train(nn.Sequential(first, second)), train(first)


def check_ddp_deepcopy_and_pickle():
    model = ps.DistributedDataParallel(mlp())
    train(model, 2)
    if RANK == 0:  # an average of weights often lives on one rank
        torch.testing.assert_close(copy.deepcopy(model.module).state_dict(), model.module.state_dict())
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    expected = train(GlooDDP(copy.deepcopy(model.module)))
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False), model):
        torch.testing.assert_close(train(twin), expected)
    averaged = torch.optim.swa_utils.AveragedModel(model)
    averaged.update_parameters(model)
    with torch.no_grad():
        assert torch.equal(averaged(batch(0)), model(batch(0)))


@compared
def check_ddp_a_users_comm_hook(wrap):
    def halving(group, bucket):
        return default_hooks.allreduce_hook(group, bucket).then(lambda future: future.value() / 2)

    model = wrap(mlp())
    model.register_comm_hook(model.process_group, halving)
    return train(model)


@compared
def check_ddp_torchs_powersgd_hook(wrap):
    model = wrap(mlp(width=32))
    model.register_comm_hook(powerSGD_hook.PowerSGDState(model.process_group, 2, 2), powerSGD_hook.powerSGD_hook)
    return train(model)


def check_ddp_torchs_powersgd_hook_with_buckets_of_one_size():
    def trained(hook):
        torch.manual_seed(0)
        network = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8)))
        model = ps.DistributedDataParallel(network, bucket_cap_mb=0.01)
        model.register_comm_hook(powerSGD_hook.PowerSGDState(model.process_group, 2, start_powerSGD_iter=2), hook)
        return train(model, 8, lambda step: model(batch(step, None, 4, 64)))

    def one_at_a_time(state, bucket):
        future = powerSGD_hook.powerSGD_hook(state, bucket)
        future.wait()
        return future

    torch.testing.assert_close(trained(powerSGD_hook.powerSGD_hook), trained(one_at_a_time), rtol=0, atol=0)


def check_ddp_python_reducer():
    def trained(wrap):
        model = wrap(Layers())
        compiled = torch.compile(model, backend="eager")

        def forward(step):
            with model.no_sync():
                loss_of(compiled(batch(50 + step))).backward()
            return compiled(batch(step))

        return train(model, forward=forward)

    expected = trained(GlooDDP)
    with torch._dynamo.config.patch(optimize_ddp="python_reducer"):
        torch.testing.assert_close(trained(ps.DistributedDataParallel), expected, rtol=1e-5, atol=1e-6)
        with torch._dynamo.config.patch(compiled_autograd=True):
            model = ps.DistributedDataParallel(Layers())
            torch.compile(lambda: loss_of(model(batch(0))).backward(), backend="eager")()
            assert_same_on_all_ranks(parameter.grad for parameter in model.parameters())


@compared
def check_ddp_rarer_arguments(wrap):
    network = mlp(RANK)
    delayed = {
        "delay_all_reduce_named_params": list(network.named_parameters())[2:4],
        "param_to_hook_all_reduce": network[0].weight,
    }
    if wrap is GlooDDP:  # torch never waits for the delayed sum, so on Gloo it races with the optimizer
        delayed = {}
    newer = {"skip_all_reduce_unused_params": True} if torch.__version__ >= (2, 8) else {}
    skipping = wrap(Layers(), find_unused_parameters=True, bucket_cap_mb=1e-4, **newer)
    return [
        train(wrap(network, **delayed)),
        train(wrap(mlp(RANK), init_sync=False)),
        train(skipping, forward=lambda step: skipping(batch(step), [1, 2])),
    ]


def check_ddp_join_can_throw_on_all_ranks():
    model = ps.DistributedDataParallel(mlp())
    raises = pytest.raises(RuntimeError, match="exhausted") if SIZE > 1 else contextlib.nullcontext()
    with raises, model.join(throw_on_early_termination=True):
        train(model, 1 + RANK)
    assert_same_on_all_ranks(model.parameters())


@compared
def check_ddp_frozen_and_ignored_parameters(wrap):
    network = mlp(RANK)
    network[0].requires_grad_(False)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(network, ["4.bias"])
    return train(wrap(network))


def check_ddp_takes_a_users_compressor_and_bytepss_argument_order():
    calls = Doubling.calls
    torch.testing.assert_close(train(ps.DistributedDataParallel(mlp(), None, True, Doubling)), train(GlooDDP(mlp())))
    assert Doubling.calls == calls + 4 * 6


def check_ddp_in_a_subgroup():
    members = list(range(SIZE))[-2:]
    groups = dist.new_group(members), dist.new_group(members, backend="gloo")
    if RANK in members:
        expected = train(GlooDDP(mlp(RANK), process_group=groups[1]))
        for group in groups:
            torch.testing.assert_close(train(ps.DistributedDataParallel(mlp(RANK), process_group=group)), expected)


def check_ddp_is_unharmed_by_broadcasts_and_a_distributed_optimizer():
    def run(extras):
        model = ps.DistributedDataParallel(mlp(RANK))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        if extras:
            ps.DistributedOptimizer(optimizer, model.named_parameters())
        with model.join() if not extras or extras == "uneven" else contextlib.nullcontext():
            for step in range(3):
                if extras is True:
                    ps.broadcast_parameters(model.state_dict(), 0)
                    ps.broadcast_optimizer_state(optimizer, 0)
                optimizer.zero_grad()
                loss_of(model(batch(step))).backward()
                optimizer.step()
            if extras == "uneven" and RANK == 0:
                optimizer.zero_grad()
                optimizer.step()  # sends nothing, so the others need not
        return model.state_dict()

    expected = run(False)
    for extras in (True, "uneven"):
        torch.testing.assert_close(run(extras), expected, rtol=0, atol=0)


def check_ddp_repeats_bit_for_bit():
    first, second = (train(ps.DistributedDataParallel(mlp(width=200), bucket_cap_mb=mb)) for mb in (0.01, 25))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert_same_on_all_ranks(first.values())


@compared
def check_stock_ddp_on_the_psrt_backend(wrap):
    stock = wrap if wrap is GlooDDP else nn.parallel.DistributedDataParallel
    joining = stock(nn.Sequential(Layers(), nn.BatchNorm1d(8)).double())  # BatchNorm magnifies a sum's rounding
    for divide in (True, False):
        with joining.join(divide_by_initial_world_size=divide):
            train(joining, 1 + RANK, lambda step: joining(batch(step).double()))
    return train(stock(mlp(RANK))), train(stock(Lookup())), joining.state_dict()


def check_register_hook_on_a_gloo_ddp():
    def gradient(compression):
        model = GlooDDP(mlp(width=200))
        if compression:
            ps.register_hook(model, compression=compression)
        train(model, 1)
        return model.module[2].weight.grad

    exact, lossy = gradient(None), gradient("bf16")
    torch.testing.assert_close(gradient("none"), exact)
    assert (lossy - exact).norm() < 0.01 * exact.norm()
    assert torch.equal(lossy, lossy.bfloat16().float()) == (ps.local_size() < SIZE)
    with pytest.raises(TypeError, match="DistributedDataParallel"):
        ps.register_hook(mlp())


if __name__ == "__main__":
    run_checks(globals(), RANK)
