"""Each check loads what commit b790171 stored, and must go on training as that run did. It uses only public names.

That commit wrote the files in test_release.py's jobs, with WRITE=1 and the checks' names after the folder.
"""

import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from checks import run_checks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import psrt.torch as ps

ps.init()
RANK, WRITES, STORED = ps.rank(), "WRITE" in os.environ, Path(__file__).parents[1] / "released/b790171"
TOPK, BEFORE, AFTER = "topk:ratio=0.1", range(5), range(5, 11)
LOCAL_STEPS = {"steps": 4, "lr": 0.75, "momentum": 0.5, "fragments": 2, "delay": 3}


def drawn(shape, *seed):
    """Multiples of 1/1024, whose sums are exact in any order."""
    return torch.from_numpy(np.random.RandomState([RANK, *seed]).randint(-999, 999, shape) / 1024).float()


class Known(nn.Module):
    """Two of its parameters have one shape, so that only their names and order tell their states apart."""

    def __init__(self):
        super().__init__()
        self.second, self.first, self.bias = (nn.Parameter(torch.zeros(shape)) for shape in [(6, 4), (6, 4), 3])

    def forward(self, step):
        return sum((p * drawn(p.shape, step, index)).sum() for index, p in enumerate(self.parameters()))


def sgd(parameters, momentum=0.5, **options):
    return torch.optim.SGD(parameters, 0.5, momentum, **options)


def train(model, optimizer, steps, finishes=False):
    """Returns the weights after each step, or with `finishes` only after the last."""

    def weights():
        whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
        return torch.cat([p.detach().flatten() for p in whole])

    history = []
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
        history.append(weights())
    if finishes:
        optimizer.finish()
    return weights() if finishes else torch.stack(history)


def store(name, value, on_each_rank=False):
    if on_each_rank or RANK == 0:
        torch.save(value, STORED / f"{name}.pt")
    ps.barrier()


def note(name, history):
    store(f"{name}.next", torch.stack(ps.allgather_object(history)))


def assert_as_noted(name, history, tolerance=0):
    noted = torch.load(STORED / f"{name}.next.pt", weights_only=True)[RANK]
    torch.testing.assert_close(history, noted, rtol=0, atol=tolerance)


def assert_resumes(name, make, on_each_rank=False, finishes=False, tolerance=0):
    """Returns what the file holds."""
    file = f"{name}.{RANK}" if on_each_rank else name
    if WRITES:
        model, optimizer = make()
        train(model, optimizer, BEFORE, finishes)
        store(file, {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, on_each_rank)
        note(name, train(model, optimizer, AFTER, finishes))
    (model, optimizer), saved = make(), torch.load(STORED / f"{file}.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_as_noted(name, train(model, optimizer, AFTER, finishes), tolerance)
    return torch.load(STORED / f"{file}.pt", weights_only=True)


def assert_resumes_through_dcp(name, make):
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if WRITES:
        train(*(pair := make()), BEFORE)
        dcp.save(state_of(*pair), checkpoint_id=STORED / name)
        note(name, train(*pair, AFTER))
    dcp.load(state := state_of(*(pair := make())), checkpoint_id=STORED / name)
    set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    assert_as_noted(name, train(*pair, AFTER))


def assert_unpickles(name, make, use):
    """A copy lacks some of what its original has, so what is noted is how a copy went on."""
    if WRITES:
        store(name, make())
        note(name, use(torch.load(STORED / f"{name}.pt", weights_only=False)))
    assert_as_noted(name, use(loaded := torch.load(STORED / f"{name}.pt", weights_only=False)))
    return loaded


def ddp():
    model = ps.DistributedDataParallel(Known(), compression=TOPK)
    return model, sgd(model.parameters())


def named(pace=None, **options):
    model = Known()
    return model, ps.DistributedOptimizer(sgd(model.parameters(), **options), model.named_parameters(), TOPK, pace=pace)


def unnamed(parameters_of=Known.parameters, compression=TOPK):
    model = Known()
    return model, ps.DistributedOptimizer(sgd(parameters_of(model)), compression=compression)


def check_local_steps_with_fragments_in_flight():
    def make():
        optimizers.append((pair := named(ps.LocalSteps(**LOCAL_STEPS), weight_decay=0.25))[1])
        return pair

    optimizers = []
    assert assert_resumes("local_steps", make, on_each_rank=True)["optimizer"]["psrt_pace"]["version"] == 2
    for optimizer in optimizers:
        optimizer.finish()


def check_first_k():
    """Its residuals may be converted from sums to means."""
    assert_resumes("first_k", lambda: named(ps.FirstK(2)), finishes=True, tolerance=2e-6)


def check_async():
    """No gradient depends on the weights and no sum rounds, so the order of the changes does not matter."""
    assert_resumes("async", lambda: named(ps.Async(), momentum=0), on_each_rank=True, finishes=True)


def check_an_optimizer_with_named_parameters():
    assert "psrt" in assert_resumes("named", named)["optimizer"]


def check_an_optimizer_without_names():
    assert "psrt" in assert_resumes("unnamed", unnamed)["optimizer"]


def check_an_optimizer_with_torchs_param_names():
    saved = assert_resumes("param_names", lambda: unnamed(Known.named_parameters))["optimizer"]
    assert "psrt" in saved and "param_names" in saved["param_groups"][0]


def check_the_plan_of_an_optimizer_with_torchs_param_names():
    path = STORED / "param_names.plan.json"
    if WRITES:
        model, optimizer = unnamed(Known.named_parameters)
        history = train(model, optimizer, BEFORE)
        if RANK == 0:
            optimizer.save_plan(path)
        note("param_names.plan", history)
    assert_as_noted("param_names.plan", train(*unnamed(Known.named_parameters, path), BEFORE))


def check_a_ddp_models_metadata():
    assert "psrt" in assert_resumes("ddp", ddp)["model"]._metadata["module"]


def check_psrt_models():
    def make():
        model = nn.parallel.DistributedDataParallel(Known())
        return model, sgd(model.parameters())

    assert "psrt_models" in assert_resumes("exec", make)["optimizer"]


def check_dcp_of_ddp():
    assert_resumes_through_dcp("dcp_ddp", ddp)


def check_dcp_of_an_optimizer():
    assert_resumes_through_dcp("dcp_optimizer", named)


def check_dcp_of_hsdp():
    def make():
        ps.register_hook(model := fully_shard(Known(), mesh=mesh), TOPK)
        return model, sgd(model.parameters())

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    assert_resumes_through_dcp("dcp_hsdp", make)


def check_a_pickled_ddp():
    def make():
        train(*(pair := ddp()), BEFORE)
        return pair[0]

    loaded = assert_unpickles("pickled_ddp", make, lambda model: train(model, sgd(model.parameters()), AFTER))
    assert isinstance(loaded, ps.DistributedDataParallel)


def check_a_pickled_sync_batch_norm():
    def make():
        use(layer := ps.SyncBatchNorm(3, eps=0.125, momentum=0.25))
        return layer

    def use(layer):
        output = layer(inputs := drawn((4, 3), 0).requires_grad_())
        (output * drawn((4, 3), 1)).sum().backward()
        sgd(layer.parameters()).step()
        return torch.cat([x.detach().flatten() for x in (output, inputs.grad, *layer.state_dict().values())])

    assert isinstance(assert_unpickles("pickled_sync_batch_norm", make, use), ps.SyncBatchNorm)


def check_a_pickled_pace():
    def use(pace):
        return train(*named(pace, weight_decay=0.25), range(11), finishes=True)

    assert isinstance(assert_unpickles("pickled_pace", lambda: ps.LocalSteps(**LOCAL_STEPS), use), ps.LocalSteps)


def check_a_pickled_optimizer():
    def make():
        train(*(pair := named()), BEFORE)
        return pair

    _, optimizer = assert_unpickles("pickled_optimizer", make, lambda pair: train(*pair, AFTER))
    assert type(optimizer) is torch.optim.SGD


run_checks(globals(), RANK)
