"""The GPU pipeline against the path through the host, in a job of any shape. tests/gpu/rig.py says on which device."""

import collections
import contextlib
import copy
import itertools
import sys
import threading
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from checks import logged, run_checks
from models import Layers, assert_same_on_all_ranks, batch, loss_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import psrt.torch as ps
from psrt.cuda import machine, pipeline
from psrt.protocol.messages import TensorSpec
from psrt.torch._c10d.shares import own_elements
from psrt.torch._replica.digests import digests
from psrt.torch._runtime import residents, sessions
from psrt.worker.operation import Bucket, Operation, TensorList

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for, through_the_host

ps.init()
RANK, ENGINE = ps.rank(), sessions.current().engine
# Small, so that every copy goes round the ring and buckets are cut into batches.
pipeline.SLOT_BYTES = 30_000
machine.SECTION_ELEMENTS = 100_000
ENGINE.core.native.set_task_elements(200_000)
RIG = rig_for(RANK)
SHAPE = (523, 131)  # enough for two ranks to have a share
COMPRESSES = ENGINE.config.uses_servers
LARGEST_MACHINE = max(len(ranks) for ranks in ENGINE.topology.machines_of(()).values())
HAS_KERNELS = not RIG.simulated or bool(RIG.device.library)
PATHS = {"device": contextlib.nullcontext, "host": through_the_host}


def gradient(step, dtype=torch.float32, shape=SHAPE):
    """Its sums are exact in any order."""
    return (batch(step, None, *shape) * 16).round().div(16).to(RIG.place, dtype)


def own_pipeline():
    ps.push_pull(gradient(0, shape=(1,)), name="start the pipeline")
    return residents._first.pipeline


def device_counts():
    """Only the simulated device counts."""
    return RIG.device.counts.copy() if RIG.simulated else collections.Counter()


class Given(nn.Module):
    """The gradient of its second parameter is its input."""

    def __init__(self, like):
        super().__init__()
        self.first, self.given, self.last = (nn.Parameter(like.new_zeros(shape)) for shape in (5, like.shape, 70_000))

    def forward(self, x):
        return (self.given * x).sum() + (self.first.sum() + self.last.sum()) * RANK


def through_ddp(spec, tensors):
    """The means of those gradients, which lie in a bucket between two that stay exact."""
    model = Given(tensors[0])
    wrapper, means = ps.DistributedDataParallel(model, compression=spec), []
    for tensor in tensors:
        model.zero_grad()
        wrapper(tensor).backward()
        means.append([parameter.grad.clone() for parameter in model.parameters()])
    return means


def assert_as_through_the_host(name, spec, tensors, average=True, path=contextlib.nullcontext):
    """What precedes the slash in a name does not change its random streams."""
    for step, tensor in enumerate(tensors):
        with through_the_host():
            expected = ps.push_pull(tensor, average, f"host/{name} {spec}", compression=spec)
        with path():
            got = ps.push_pull(tensor, average, f"device/{name} {spec}", compression=spec)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True, msg=f"{name} {spec}, step {step}")
    return got


def assert_both_ways_as_through_the_host(name, spec, tensors):
    """`push_pull` runs no collective among the GPUs, and DDP does."""
    tensors = list(tensors)
    with through_the_host():
        expected = through_ddp(spec, tensors)
    # NCCL's mean of three is rounded in another way, and that of 16-bit values once more.
    if LARGEST_MACHINE == 1 or (tensors[0].dtype == torch.float32 and (RIG.simulated or LARGEST_MACHINE in (2, 4, 8))):
        torch.testing.assert_close(through_ddp(spec, tensors), expected, rtol=0, atol=0, equal_nan=True, msg=spec)
    else:
        for got, of_host in zip(through_ddp(spec, tensors), expected, strict=True):
            if of_host[1].isfinite().all():
                assert (got[1] - of_host[1]).float().norm() < 0.2 * of_host[1].float().norm(), spec
            assert_same_on_all_ranks(tensor.nan_to_num() for tensor in got)
    return assert_as_through_the_host(name, spec, tensors)


def check_every_family_gives_the_hosts_bits_and_keeps_its_state():
    for spec in ("none", "fp16", "rotate", "qsgd", "thc", "onebit", "signum", "topk:downlink=union", "randomk"):
        assert_both_ways_as_through_the_host("x", spec, [gradient(0), gradient(1)])
    for spec in ("threshold:threshold=2", "dgc:momentum=0.9,warmup=2,dense_warmup=1", "thc:dense_warmup=1"):
        assert_both_ways_as_through_the_host("x", spec, map(gradient, range(4)))
    assert not (COMPRESSES and HAS_KERNELS) or residents._first.kernels.allows(frozenset()), "the kernels are off"


def check_sixteen_bit_sums():
    for dtype, spec in ((torch.float16, "none"), (torch.bfloat16, "efsignsgd"), (torch.float16, "thc")):
        assert_as_through_the_host(dtype, spec, [gradient(step, dtype) for step in range(2)], average=False)
        assert_both_ways_as_through_the_host(f"{dtype} mean", spec, [gradient(step, dtype) for step in range(2)])


def check_codecs_without_a_kernel_run_on_the_cpu_and_say_so_once():
    with logged() as lines:
        for spec in ("u8bit", "powersgd", "topk:device=cpu", "topk:block=8192", "rotate:clip=1"):
            assert_both_ways_as_through_the_host("x", spec, [gradient(0), gradient(1)])
    said = [line.split(" has no")[0] for own in ps.allgather_object(lines) for line in own if "no GPU kernel" in line]
    on_the_wire = ["a block of over 4096 elements", "powersgd", "u8bit"] * COMPRESSES  # one machine clips too
    assert sorted(said) == sorted(["clipping", *on_the_wire] * HAS_KERNELS), said


def check_an_overflow_reaches_every_rank_and_leaves_no_trace():
    overflow = gradient(1)
    overflow[-1, -1] = float("inf") if ps.size() - 1 == RANK else 0
    for spec in ("topk", "bf16"):
        steps = [gradient(0), overflow, gradient(2)]
        assert assert_both_ways_as_through_the_host("overflow", spec, steps).isfinite().all()
        assert [bool(means[1].isfinite().all()) for means in through_ddp(spec, steps)] == [True, False, True]


def check_a_late_gradient_is_awaited():
    for spec in ("rotate", "thc", "rotate:device=cpu"):
        values = gradient(0)
        with through_the_host():
            expected = ps.push_pull(values, name=f"host/late {spec}", compression=spec)
        with RIG.late(values) as tensor:
            assert torch.equal(ps.push_pull(tensor, name=f"device/late {spec}", compression=spec), expected), spec


def thc_bucket(name, values):
    """Three tensors, in place."""
    tensors = TensorList([TensorSpec(f"{name} {i}", "float32", (40, 131), "mean", "thc") for i in range(3)])
    resident = residents.resident(ENGINE, values, values, {"thc"})
    ENGINE.submit([request := Bucket(tensors, resident, 0, np.zeros(3, np.int64), 1.0, True)])
    return request


def check_thcs_ranges_take_one_launch_and_hold_up_no_other_bucket():
    """Only the simulated device can withhold gradients for as long as it takes."""
    if not (RIG.simulated and COMPRESSES and HAS_KERNELS) or LARGEST_MACHINE > 1:
        return
    late, expected, early = (gradient(0, shape=(120, 131)) for _ in range(3))
    thc_bucket("prompt/bucket", expected).wait()
    other, out = residents.resident(ENGINE, early, early, {"rotate"}), torch.empty_like(early)
    awaited, released, before = threading.Event(), threading.Event(), RIG.device.counts["encode_ranges"]
    others = [
        Operation(TensorSpec(f"early {spec}", "float32", early.shape, "mean", spec), None, None, resident=resident)
        for spec, resident in (("rotate", other), ("none", residents.resident(ENGINE, expected, out, {"rotate"})))
    ]
    RIG.device.mark().synchronize()
    RIG.device.current.queue.append(lambda: (awaited.set(), released.wait(120)))
    try:
        request = thc_bucket("late/bucket", late)
        assert awaited.wait(60)
        ENGINE.submit(others)
        assert all(operation.wait(30) for operation in others) and not request.done
    finally:
        released.set()
    request.wait()
    assert torch.equal(late, expected) and RIG.device.counts["encode_ranges"] == before + 1


def check_ranks_may_submit_in_any_order():
    tensors = {number: gradient(number, shape=(1 + 9001 * number,)) for number in range(12)}
    with through_the_host():
        expected = {number: ps.push_pull(tensor, name=f"in order {number}") for number, tensor in tensors.items()}
    order = torch.randperm(12, generator=torch.Generator().manual_seed(RANK)).tolist()
    handles = {number: ps.push_pull_async_inplace(tensors[number], name=f"any {number}") for number in order}
    assert all(torch.equal(ps.synchronize(handle), expected[number]) for number, handle in handles.items())


def check_ranks_may_differ_in_where_a_tensor_is_and_state_follows():
    for spec in ("onebit", "thc"):
        for step, on_host in enumerate((False, RANK == 0, False, True, False)):
            assert_as_through_the_host("mixed", spec, [gradient(step)], path=PATHS["host" if on_host else "device"])


def check_a_subgroup_with_some_of_a_machines_ranks():
    members = list(range(min(2, ps.size())))
    group, tensor = dist.new_group(members), torch.full(SHAPE, RANK + 1.0, device=RIG.place)
    if RANK in members:
        dist.all_reduce(tensor, group=group)
        assert (tensor == sum(members) + len(members)).all()


def network():
    torch.manual_seed(0)
    layers = nn.Linear(8, 301), nn.Tanh(), nn.Linear(301, 301), nn.Tanh(), nn.Linear(301, 67), nn.Linear(67, 2)
    return nn.Sequential(*layers).to(RIG.place)


def train(model, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        losses.append(loss_of(model(batch(step % 2).to(RIG.place)) - 1))
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def assert_equal_to_rounding(got, expected):
    """With three ranks or more on a machine, NCCL adds in another order than the host."""
    torch.testing.assert_close(got, expected, rtol=1e-5 if LARGEST_MACHINE <= 2 else 2e-2, atol=0)


def check_ddp_trains_as_through_the_host():
    losses = {}
    for name, path in PATHS.items():
        with path():
            model = ps.DistributedDataParallel(network(), compression="rotate:bits=4", bucket_cap_mb=0.1)
            losses[name] = train(model, torch.optim.SGD(model.parameters(), 0.02), range(6))
            assert_same_on_all_ranks(model.parameters())
    assert_equal_to_rounding(losses["device"], losses["host"])
    assert losses["device"][-2:].sum() < 0.7 * losses["device"][:2].sum()


def check_adam_is_corrected_in_one_launch_and_as_through_the_host():
    for dtype in (torch.float32, torch.bfloat16):
        moments = {}
        for name, path in PATHS.items():
            model = Given(gradient(0, dtype))
            wrapper, optimizer = (
                ps.DistributedDataParallel(model, compression="rotate"),
                torch.optim.Adam([model.given]),
            )
            for step in range(2):
                with through_the_host():
                    model.zero_grad(), wrapper(gradient(step, dtype)).backward()
                assert ps.push_pull(gradient(0, dtype), name=f"load {dtype}", compression="rotate").any()
                before = device_counts()
                with path():
                    optimizer.step()
            launches, moments[name] = (device_counts() - before)["launches"], optimizer.state[model.given]["exp_avg_sq"]
            assert launches == (name == "device" and COMPRESSES and HAS_KERNELS and RIG.simulated)
        assert torch.equal(moments["device"], moments["host"])


def check_codec_errors_are_sampled_as_on_the_host_and_residuals_stay_on_the_device():
    spec, reported, wanted = "topk:ratio=0.3", {}, None

    def shares_of(model):
        """A rank samples the residual of its own share, which follows from the model's number."""
        gradients = model._synchronizer.table
        large = (gradients.tensor(parameter) for parameter in gradients.names if parameter.numel() > 10_000)
        return [own_elements(gradients.group, tensor, rank) for tensor in large for rank in range(ps.size())]

    for name, path in PATHS.items():
        with path():
            candidates = (ps.DistributedDataParallel(network(), compression=spec) for _ in itertools.count())
            wanted = shares_of(model := next(each for each in candidates if wanted in (None, shares_of(each))))
            train(model, torch.optim.SGD(model.parameters(), 0.01), range(6))
        reported[name], gradients = ps.stats().codecs.get(spec), model._synchronizer.table
        if name == "device" and COMPRESSES and HAS_KERNELS and LARGEST_MACHINE == 1:  # others may have no share
            assert any(gradients.snapshot(parameter).native.on_device(0) for parameter in gradients.names)
        model.set_compression("none")
    if COMPRESSES:
        torch.testing.assert_close(reported["device"][2:5], reported["host"][2:5], rtol=0.2, atol=0)


def check_the_optimizer_trains_as_through_the_host_and_its_state_is_saved():
    def wrapped(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.02)
        return ps.DistributedOptimizer(optimizer, model.named_parameters(), compression="onebit")

    losses = {}
    for name, path in PATHS.items():
        with path():
            train(model := network(), optimizer := wrapped(model), range(2))
            (twin := network()).load_state_dict(copy.deepcopy(model.state_dict()))
            state = optimizer.compression_state_dict()
            losses[name] = train(model, optimizer, range(2, 5))
            (resumed := wrapped(twin)).load_compression_state_dict(state)
            assert_equal_to_rounding(train(twin, resumed, range(2, 5)), losses[name])
    assert_equal_to_rounding(losses["device"], losses["host"])


def check_shards_train_as_through_the_host_and_only_payloads_leave_the_device():
    machines, results = ENGINE.topology.machines_of(()), {}
    if len({len(ranks) for ranks in machines.values()}) > 1:
        return
    mesh = init_device_mesh(RIG.place.type, (len(machines), ps.local_size()), mesh_dim_names=("replicate", "shard"))
    for name, path in PATHS.items():
        with path():
            model = network()
            for module in (model[2], model):
                fully_shard(module, mesh=mesh)
            ps.register_hook(model, "onebit")
            results[name] = train(model, optimizer := torch.optim.SGD(model.parameters(), 0.02), range(6))
            before = device_counts()
            train(model, optimizer, range(6, 12))
            grown = device_counts() - before
        if RIG.simulated and HAS_KERNELS and name == "device" and len(machines) > 1:
            assert 0 < grown["bytes down"] < 6 * sum(p.to_local().nbytes for p in model.parameters()) / 8
            assert not grown.get("collectives")
    assert_equal_to_rounding(results["device"], results["host"])
    assert results["device"][-2:].sum() < 0.7 * results["device"][:2].sum()


def check_a_model_that_is_sharded_over_all_ranks_trains_as_through_the_host():
    machines, results = ENGINE.topology.machines_of(()), {}
    if len(machines) == 1:
        return
    mesh = init_device_mesh(RIG.place.type, (ps.size(),))
    for name, path in PATHS.items():
        with path():
            model = network()
            for module in (model[2], model):
                fully_shard(module, mesh=mesh)
            ps.register_hook(model, "rotate:bits=4")
            results[name] = train(model, optimizer := torch.optim.SGD(model.parameters(), 0.02), range(6))
            before = device_counts()
            train(model, optimizer, range(6, 8))
            grown = device_counts() - before
        if RIG.simulated and name == "device":
            assert bool(grown.get("collectives")) == (ps.local_size() > 1)
            sends = ps.local_rank() < max(len(ranks) for m, ranks in machines.items() if m != ENGINE.config.machine)
            assert not (HAS_KERNELS and sends) or 0 < grown["bytes down"] < 2 * sum(
                map(torch.numel, model.parameters())
            )
    torch.testing.assert_close(results["device"], results["host"], rtol=0.02, atol=0)  # each has its own random draws
    assert results["device"][-2:].sum() < 0.9 * results["device"][:2].sum()


def check_fragments_stream_as_through_the_host_and_only_payloads_leave_the_device():
    results, pace = {}, ps.LocalSteps(4, lr=1, momentum=0, fragments=2, delay=2)
    ps.push_pull(gradient(0), name="check the kernels", compression="onebit")
    for name, path in PATHS.items():
        with path():
            model = network()
            plain = torch.optim.SGD(model.parameters(), 0.02)
            optimizer = ps.DistributedOptimizer(plain, model.named_parameters(), "onebit", pace=pace)
            before = device_counts()
            results[name] = train(model, optimizer, range(12))
            optimizer.finish()
            grown = device_counts() - before
            assert_same_on_all_ranks(model.parameters())
        if RIG.simulated and name == "device" and COMPRESSES and HAS_KERNELS and ps.local_size() == 1:
            assert 0 < grown["bytes down"] < 3 * sum(p.nbytes for p in model.parameters()) / 8
    assert_equal_to_rounding(results["device"], results["host"])
    assert results["device"][-2:].sum() < 0.7 * results["device"][:2].sum()


def check_a_rank_that_has_joined_is_stood_in_for():
    results = {}
    for name, path in PATHS.items():
        with path():
            model = Layers().to(RIG.place)
            optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model.named_parameters())
            train(model, optimizer, range(3 if RANK else 1))
            ps.join()
            results[name] = nn.utils.parameters_to_vector(model.parameters())
    torch.testing.assert_close(results["device"], results["host"])


def check_digests_are_the_hosts():
    tensors = [gradient(0), gradient(1, torch.bfloat16, (33,)), gradient(2).t(), gradient(3, shape=((1 << 22) + 5,))]
    assert digests(tensors) == digests([tensor.cpu() for tensor in tensors])


class Watching(TorchDispatchMode):
    """Notes each value that the host reads, and the largest float64 tensor."""

    reads = widest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.reads += function is torch.ops.aten._local_scalar_dense.default
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            self.widest = max(self.widest, result.numel())
        return result


def check_neither_a_learning_rate_in_a_tensor_nor_sync_batch_norm_is_read_on_the_host():
    layers = nn.Sequential(network()[:3], ps.SyncBatchNorm(301).to(RIG.place))
    model = ps.DistributedDataParallel(layers, compression="onebit")
    model.attach(torch.optim.SGD(model.parameters(), torch.tensor(0.1, device=RIG.place)))
    for step in range(3):
        model.zero_grad()
        with Watching() as watching:
            loss_of(model(batch(step, None, 64, 8).to(RIG.place))).backward()
    assert watching.reads == 0 and 0 < watching.widest <= 3 * 301


def check_no_pinned_memory_is_allocated_after_the_start():
    own_pipeline()
    before = device_counts()
    through_ddp("onebit", [gradient(0), gradient(1)])
    assert not (device_counts() - before)["bytes pinned"]


run_checks(globals(), RANK)
ps.shutdown()
