"""Sharded models on 2 machines of 2 ranks, against stock HSDP. Each check runs for both ways in."""

import functools
import gc
import itertools
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import eventually, logged, needs, run_checks
from models import Layers, Lookup, assert_same_on_all_ranks, batch, failing_backward, loss_of, mlp
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import psrt.torch as ps
from psrt.errors import SetupError
from psrt.planner.profile import load_profile
from psrt.torch import elastic

dist.init_process_group(os.environ.get("BACKEND", "psrt"))
ps.init()
RANK = ps.rank()
MESH = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
WAYS = ("hook", "optimizer")


class Net(nn.Module):
    """With tied weights, uneven shards, an empty one, and a frozen layer with an adapter."""

    def __init__(self, checkpoints=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head, self.checkpoints = nn.Embedding(301, 128), nn.Linear(128, 301), checkpoints
        self.head.weight = self.table.weight
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(128, 131), nn.Tanh(), nn.Linear(131, 128)) for _ in "ab")
        self.blocks[1][0].requires_grad_(False)
        self.down, self.up = nn.Linear(128, 1), nn.Linear(1, 128)

    def forward(self, x):
        x = self.table((40 * x.abs()).long() % 200)
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x))
        return self.head(x + self.up(self.down(x))) / 10


def mesh_for(way):
    return MESH["shard"] if way == "optimizer" else MESH


def wrap(way, model, optimizer, compression=None):
    if way == "optimizer":
        return ps.DistributedOptimizer(optimizer, model.named_parameters(), compression)
    return ps.register_hook(model, compression) if way == "hook" else None


class Trainer:
    def __init__(self, way, compression="none", checkpoints=False, **options):
        self.model = Net(checkpoints)
        for module in (*self.model.blocks, self.model):
            fully_shard(module, mesh=mesh_for(way), **options)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5 * (compression != "signum"))
        self.control = wrap(way, self.model, self.optimizer, compression)

    def train(self, steps=range(3), before=lambda self, step: None):
        for step in steps:
            before(self, step)
            loss_of(self.model(batch(step))).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.3)
            self.optimizer.step()
            self.optimizer.zero_grad()
        shards = {name: value.to_local().detach().clone() for name, value in self.model.named_parameters()}
        dist.all_gather_object(of_replicas := [None] * 2, shards, MESH.get_group("replicate"))
        torch.testing.assert_close(*of_replicas, rtol=0, atol=0)
        return shards


def assert_as_stock_hsdp(atol=1e-5, steps=range(3), before=lambda self, step: None, ways=WAYS, **options):
    expected = Trainer("stock", **options).train(steps, before)
    for way in ways:
        torch.testing.assert_close(Trainer(way, **options).train(steps, before), expected, rtol=0, atol=atol)


def check_a_dozen_clipped_steps():
    assert_as_stock_hsdp(steps=range(12))


def check_activation_checkpointing_and_keeping_parameters_gathered():
    assert_as_stock_hsdp(checkpoints=True, reshard_after_forward=False)


def check_mixed_precision():
    assert_as_stock_hsdp(1e-4, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    assert_as_stock_hsdp(1e-3, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float16))


def check_accumulation():
    def accumulating(setter):
        def before(trainer, step):
            getattr(trainer.model, setter)(False)
            loss_of(trainer.model(batch(50 + step))).backward()
            getattr(trainer.model, setter)(True)

        return before

    assert_as_stock_hsdp(before=accumulating("set_requires_gradient_sync"))
    assert_as_stock_hsdp(before=accumulating("set_requires_all_reduce"))
    assert_as_stock_hsdp(before=lambda trainer, step: loss_of(trainer.model(batch(50 + step))).backward())


def check_every_codec_family_keeps_the_replicas_identical():
    exact, start = Trainer("stock").train(), Trainer("stock").train(range(0))
    for way in WAYS:
        for spec in ("fp16", "rotate", "thc", "onebit", "topk:ratio=0.2", "powersgd"):
            got = Trainer(way, spec).train()
            change, right = (shards["blocks.0.0.weight"] - start["blocks.0.0.weight"] for shards in (got, exact))
            assert torch.cosine_similarity(change.flatten(), right.flatten(), 0) > 0.6 and not torch.equal(
                change, right
            )


def check_rules_see_whole_parameters_and_auto_plans():
    exact = Trainer("stock").train(range(1))
    for way in WAYS:
        got = Trainer(way, {"size>=38000": "rotate:bits=1"}).train(range(1))
        errors = {name: float((got[name] - exact[name]).norm() / 0.03) for name in got}
        assert max(errors, key=errors.get) == "table.weight" and errors["table.weight"] > 0.01
    with logged() as lines:
        (trainer := Trainer("hook", "auto")).train(range(9))
    assert any("auto chose" in line for line in lines) == (RANK == 0)
    trainer.control.save_profile(path := Path(sys.argv[1], f"profile {RANK}"))
    profile = load_profile(str(path))
    assert profile.cluster.gpus == 2 and (301, 128) in [tuple(gradient.shape) for gradient in profile.tensors]


def check_rows_without_a_gradient_stay_zero():
    for way in WAYS:
        model = nn.Sequential(nn.Embedding(400, 128), nn.Linear(128, 2))
        ps.broadcast_parameters(fully_shard(model, mesh=mesh_for(way)).state_dict(), 0)
        wrap(way, model, torch.optim.SGD(model.parameters()), "rotate")
        loss_of(model(torch.arange(RANK, 400, 16))).backward()
        is_used = torch.arange(400) % 16 < 4
        assert torch.equal(model[0].weight.grad.full_tensor().any(1), is_used)


def check_gradients_leave_during_backward():
    for way in WAYS:
        trainer, before, early = Trainer(way), ps.stats(), []

        def wait_for_the_wire(gradient, before=before, early=early):
            eventually(lambda: (ps.stats() - before).dense_bytes_sent > 30_000)
            early.append(True)

        trainer.model.table.register_forward_hook(lambda _, __, out: out.register_hook(wait_for_the_wire) and None)
        loss_of(trainer.model(batch(0))).backward()
        assert early


def check_an_overflow_in_one_shard_leaves_no_trace_in_the_other():
    def overflow(trainer, step):
        if step == 1:
            loss = loss_of(trainer.model(batch(77)))
            (loss + trainer.model.table.weight[0].sum() * torch.inf).backward()
            assert trainer.model.table.weight.grad.to_local().isfinite().all() == RANK % 2
            trainer.optimizer.zero_grad()

    for way in WAYS:
        expected = Trainer(way, "topk", reshard_after_forward=False).train()
        got = Trainer(way, "topk", reshard_after_forward=False).train(before=overflow)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


def check_parameters_that_are_replaced_after_hooking_are_still_averaged():
    results = []
    for is_hooked in (False, True):
        with torch.device("meta"):
            model = fully_shard(mlp(), mesh=MESH)
        if is_hooked:
            ps.register_hook(model)
        model.to_empty(device="cpu").load_state_dict(fully_shard(mlp(), mesh=MESH).state_dict())
        trained(model, torch.optim.SGD(model.parameters(), 0.1), [RANK])
        model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)
        results.append(trained(model, torch.optim.SGD(model.parameters(), 0.1), [RANK]))
    torch.testing.assert_close(*results)


def check_a_model_that_is_moved_after_wrapping_is_still_averaged_during_backward():
    assert_as_stock_hsdp(before=lambda trainer, step: trainer.model.to("cpu"))


def check_codec_state_follows_parameters_that_are_replaced():
    (first := Trainer("hook", "topk")).train()
    second = Trainer("hook", "topk")
    second.model.load_state_dict(
        {name: value.clone() for name, value in second.model.state_dict().items()}, assign=True
    )
    second.model.head.weight = second.model.table.weight
    second.optimizer = torch.optim.SGD(second.model.parameters(), 0.1, momentum=0.5)
    saved_and_loaded(first, second, "replaced")
    torch.testing.assert_close(second.train(range(3, 5)), first.train(range(3, 5)), rtol=0, atol=0)


def check_passes_that_fsdp_does_not_reduce_count():
    def before(trainer, step):
        getattr(trainer.optimizer, "set_backward_passes_per_step", int)(3)
        for syncs in (step == 1, False):
            trainer.model.set_requires_gradient_sync(syncs)
            loss_of(trainer.model(batch(50 + step + 10 * syncs))).backward()
        trainer.model.set_requires_gradient_sync(True)

    assert_as_stock_hsdp(before=before, ways=["optimizer"])


def check_gradients_travel_once_where_backward_is_finalized_by_hand():
    needs(FSDPModule, "finalize_backward")
    for way in WAYS:
        gradients = []
        for is_manual in (False, True):
            model = Trainer(way, "topk").model
            model.set_manual_backward_finalization(is_manual)
            loss_of(model(batch(0))).backward()
            if is_manual:
                model.finalize_backward()
            gradients.append([p.grad.to_local() for p in model.parameters() if p.requires_grad])
        torch.testing.assert_close(*gradients, rtol=0, atol=0)


def check_a_divide_factor_is_for_the_ranks_of_the_mesh():
    needs(FSDPModule, "set_gradient_divide_factor")

    def results(way, factor):
        model = fully_shard(mlp(), mesh=mesh_for(way))
        model.set_gradient_divide_factor(factor)
        model.set_force_sum_reduction_for_comms(dist.get_backend() == "gloo")  # it has no PREMUL_SUM
        wrap(way, model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        return trained(model, optimizer, [RANK])

    expected = trained(model := mlp(), torch.optim.SGD(model.parameters(), 0.1), range(4), 4)
    torch.testing.assert_close([results("hook", 4.0), results("optimizer", 2.0)], [expected] * 2)


def check_several_roots_and_a_parameter_outside_fsdp_make_one_exchange():
    """Machine 1 leaves the last layer and the scale out."""
    for way in WAYS:
        model, scale = Layers(), nn.Parameter(torch.ones(1))
        for layer in model.layers:
            fully_shard(layer, mesh=MESH["shard"])
        wrap(way, model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        outside, whole_model = ps.DistributedOptimizer(torch.optim.SGD([scale], 0)), Layers()

        def loss(model, rank, scale):
            return loss_of(model(batch(0, rank)) * scale if rank < 2 else model(batch(0, rank), range(3)))

        (sum(loss(whole_model, rank, 1) for rank in range(4)) / 4).backward()
        before = ps.stats().steps
        loss(model, RANK, scale).backward()
        for got, expected in zip(model.parameters(), whole_model.parameters(), strict=True):
            torch.testing.assert_close(whole(got.grad), expected.grad)
        optimizer.step(), outside.step()
        assert ps.stats().steps - before == 2


def check_a_backward_pass_that_raises_leaves_nothing_behind():
    needs(FSDPModule, "reset_iter_state")
    for way in WAYS:
        model, whole_model = Layers(), Layers()
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh_for(way))
        wrap(way, model, torch.optim.SGD(model.parameters()))
        with failing_backward(model.layers[0]):
            loss_of(model(batch(77))).backward()
        model.reset_iter_state(), model.zero_grad()
        loss_of(model(batch(0), range(3))).backward()
        (sum(loss_of(whole_model(batch(0, rank), range(3))) for rank in range(4)) / 4).backward()
        assert model.layers[3].weight.grad is None
        torch.testing.assert_close(whole(model.layers[2].weight.grad), whole_model.layers[2].weight.grad)


def check_a_hook_that_takes_a_gradient_during_backward_gets_the_mean():
    def take(parameter):
        taken.append(parameter.grad)
        parameter.grad = None

    for is_first, mesh in itertools.product((False, True), (MESH, MESH["shard"])):
        model, plain, taken = fully_shard(mlp(), mesh=mesh), mlp(), []
        steps = [
            functools.partial(ps.register_hook, model),
            functools.partial(model[0].bias.register_post_accumulate_grad_hook, take),
        ]
        for step in steps[:: -1 if is_first else 1]:
            step()
        loss_of(model(batch(0))).backward()
        (sum(loss_of(plain(batch(0, rank))) for rank in range(ps.size())) / ps.size()).backward()
        torch.testing.assert_close(list(map(whole, taken)), [plain[0].bias.grad])


def check_broadcasts_and_sync_copy_each_shard_from_its_holder():
    def own(seed):
        model = fully_shard(mlp(seed, 9), mesh=MESH["shard"])
        trained(model, optimizer := torch.optim.Adam(model.parameters(), 0.1 + seed), [seed])
        return model, ps.DistributedOptimizer(optimizer, model.named_parameters())

    def shards_of(model, optimizer):
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        assert all(moment.device_mesh == MESH["shard"] for moment in moments)
        return [t.to_local().detach() for t in (*model.parameters(), *moments)], optimizer.param_groups[0]["lr"]

    model, optimizer = own(RANK // 2)
    ps.broadcast_parameters(model.state_dict(), 2)
    ps.broadcast_optimizer_state(optimizer, 3)
    torch.testing.assert_close(shards_of(model, optimizer), shards_of(*own(1)), rtol=0, atol=0)
    model, optimizer = own(RANK // 2)
    ps.register_hook(fully_shard(mlp(width=11), mesh=MESH))
    if RANK == 2:
        gc.collect()  # the others still have that dropped model
    elastic.State(model=model, optimizer=optimizer).sync()
    torch.testing.assert_close(shards_of(model, optimizer), shards_of(*own(0)), rtol=0, atol=0)


def saved_and_loaded(first, second, name):
    def state_of(trainer):
        return dict(zip("mo", get_state_dict(trainer.model, trainer.optimizer), strict=True))

    dcp.save(state_of(first), checkpoint_id=Path(sys.argv[1], name))
    dcp.load(state := state_of(second), checkpoint_id=Path(sys.argv[1], name))
    set_state_dict(second.model, second.optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    return second


def check_topk_resumes_bit_for_bit_from_a_distributed_checkpoint():
    for way in WAYS:
        (first := Trainer(way, "topk")).train()
        second = saved_and_loaded(first, Trainer(way, "topk"), way)
        torch.testing.assert_close(second.train(range(3, 6)), first.train(range(3, 6)), rtol=0, atol=0)


def check_the_state_of_another_sharding_is_dropped_with_a_warning():
    by_columns = {"shard_placement_fn": lambda parameter: Shard(1) if parameter.shape[1:] == (128,) else None}
    for way in WAYS:
        (first := Trainer(way, "topk")).train()
        with logged() as lines:
            second = saved_and_loaded(first, Trainer(way, "topk", **by_columns), f"{way} by columns")
        assert any("psrt's state in the checkpoint is unused" in line for line in lines)
        assert not any("residual" in entry for entry in second.control.compression_state_dict()["tensors"].values())
        own = first.control.compression_state_dict()
        dist.all_gather_object(states := [None] * 2, own, MESH.get_group("shard"))
        with pytest.raises(SetupError, match=f"is of shard {1 - RANK % 2}/2"):
            first.control.load_compression_state_dict(states[1 - RANK % 2])


def check_what_cannot_work_is_refused():
    def sharded(mesh, **options):
        return fully_shard(mlp(), mesh=mesh, **options)

    def wrapped(model, **options):
        return ps.DistributedOptimizer(torch.optim.SGD(model.parameters()), model.named_parameters(), **options)

    def wrapped_after_forward(model):
        optimizer = torch.optim.SGD(model.parameters())
        model(batch(0))
        return ps.DistributedOptimizer(optimizer, model.named_parameters())

    everyone = init_device_mesh("cpu", (4,))
    on_one_machine = {"shard_placement_fn": lambda parameter: Shard(parameter.dim() - 1)} if RANK < 2 else {}
    for attempt, words in [
        (lambda: wrapped(sharded(everyone)), "sharded over all ranks, call register_hook"),
        (lambda: wrapped(sharded(MESH["shard"], **on_one_machine)), "sharded differently"),
        (lambda: wrapped(sharded(MESH)), r"call register_hook\(model\) instead"),
        (lambda: wrapped(sharded(MESH["shard"]), pace=ps.FirstK(2)), "needs the whole model"),
        (lambda: wrapped(nn.Sequential(sharded(MESH["shard"]), nn.Linear(2, 2))), "'1.weight' is a plain tensor"),
        (lambda: wrapped_after_forward(sharded(MESH["shard"], reshard_after_forward=False)), "gathered '0.weight'"),
        (lambda: ps.register_hook(Trainer("hook").model), "already"),
        (lambda: ps.DistributedDataParallel(sharded(MESH)), "takes the place of DDP"),
        (lambda: ps.register_hook(fully_shard(Lookup(), mesh=MESH)), "give 'table' sparse=False"),
        (lambda: wrapped(sharded(MESH["shard"]), process_group=MESH.get_group("shard")), "hold different shards"),
        (lambda: ps.register_hook(fully_shard(mlp(width=8 + RANK // 2), mesh=MESH)), "hold different parameters"),
    ]:
        with pytest.raises(SetupError, match=words):
            attempt()


def trained(model, optimizer, ranks, divisor=1):
    for step in range(3):
        (sum(loss_of(model(batch(step, rank))) for rank in ranks) / divisor).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list(map(whole, model.parameters()))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()


def in_one_process(model, ranks):
    return trained(model, torch.optim.SGD(model.parameters(), 0.1), ranks, len(ranks))


def check_composable_replicate():
    model = replicate(mlp())
    control = ps.register_hook(model)
    torch.testing.assert_close(
        trained(model, torch.optim.SGD(model.parameters(), 0.1), [RANK]), in_one_process(mlp(), range(4))
    )
    assert "2.weight" in control.compression_state_dict()["tensors"]


def check_pipeline_stages_and_tensor_parallel_shards():
    replicas = MESH.get_group("replicate")
    stage = mlp(RANK % 2)
    optimizer = ps.DistributedOptimizer(torch.optim.SGD(stage.parameters(), 0.1), process_group=replicas)
    expected = in_one_process(mlp(RANK % 2), dist.get_process_group_ranks(replicas))
    torch.testing.assert_close(trained(stage, optimizer, [RANK]), expected)

    model = parallelize_module(mlp(), MESH["shard"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    ps.DistributedOptimizer(optimizer, model.named_parameters(), process_group=replicas)
    torch.testing.assert_close(trained(model, optimizer, [RANK // 2]), in_one_process(mlp(), range(2)))


def check_a_schedule_of_torchs_pipelines():
    """Each machine has two stages, which have the same parameter names."""
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replicate", "shard", "stage"))
    replicas, stages = mesh.get_group("replicate"), mesh.get_group("stage")

    def part(stage):
        torch.manual_seed(stage)
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    expected = in_one_process(nn.Sequential(part(0), part(1)), range(2))[2 * (RANK % 2) :][:2]
    for way, passes in (("plain", 2), ("hook", None), ("optimizer", 1), ("optimizer", 2)):
        model = part(RANK % 2)
        if way != "plain":
            fully_shard(model, mesh=mesh["replicate", "shard"] if way == "hook" else mesh["shard"])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        if way == "hook":
            ps.register_hook(model)
        else:
            ps.DistributedOptimizer(optimizer, None, None, passes, process_group=replicas)
        stage = PipelineStage(model, RANK % 2, 2, torch.device("cpu"), group=stages)
        schedule = ScheduleGPipe(stage, 2, lambda output, _: loss_of(output))
        for step in range(3):
            schedule.step(target=torch.zeros(4)) if RANK % 2 else schedule.step(batch(step, RANK // 2))
            dist.all_gather_object(sums := [None] * 2, [whole(p.grad).sum() for p in model.parameters()], replicas)
            assert sums[0] == sums[1]
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(list(map(whole, model.parameters())), expected)


def check_push_pull_in_a_group():
    replicas, own = MESH.get_group("replicate"), torch.full((200, 100), float(RANK), requires_grad=True)
    for options in ({}, {"name": "x"}, {"name": "y", "compression": "onebit"}):
        mean = ps.push_pull(own, group=replicas, **options)
        assert mean.unique().tolist() == [RANK % 2 + 1]
    (mean * RANK).sum().backward()
    assert own.grad.unique().tolist() == [RANK % 2 + 1]
    assert ps.push_pull_inplace(torch.tensor([RANK]), False, group=MESH.get_group("shard")) == (1, 5)[RANK // 2]


def island(kind, pace, compression=None):
    """Each rank of a "bare" one computes the whole machine's loss."""
    model = network = mlp(width=131)
    if kind == "fsdp":
        fully_shard(network, mesh=MESH["shard"])
    elif kind != "bare":
        wrapper = ps.DistributedDataParallel if kind == "psrt" else nn.parallel.DistributedDataParallel
        model = wrapper(network, process_group=MESH.get_group("shard"))
    plain = torch.optim.SGD(network.parameters(), 0.1, momentum=0.5)
    optimizer = ps.DistributedOptimizer(plain, network.named_parameters(), compression, pace=pace)

    def step(number):
        ranks = (RANK // 2 * 2, RANK // 2 * 2 + 1) if kind == "bare" else (RANK,)
        (sum(loss_of(model(batch(number, rank))) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def weights():
        return torch.cat([(p.full_tensor() if kind == "fsdp" else p).detach().flatten() for p in network.parameters()])

    return optimizer, step, weights


def check_a_machine_under_ddp_or_fsdp_is_one_worker_of_local_steps():
    found = {}
    for kind in ("bare", "fsdp", "torch", "psrt"):
        optimizer, step, weights = island(kind, ps.LocalSteps(4, lr=0.8, momentum=0.3, fragments=2, delay=1))
        for number in range(9):
            step(number)
        under_way = weights()
        optimizer.finish()
        found[kind] = under_way, weights()
        torch.testing.assert_close(found[kind], found["bare"], rtol=0, atol=1e-5)
        assert_same_on_all_ranks([found[kind][1]])


def check_a_slow_island_stays_whole_under_a_quorum_or_auto():
    for kind, pace in itertools.product(("fsdp", "torch"), ("quorum", "auto")):
        quorum = ps.LocalSteps(4, lr=1, momentum=0, fragments=2, delay=1, quorum=1)
        optimizer, step, weights = island(kind, quorum if pace == "quorum" else pace, "rotate")
        own_steps = 0
        while optimizer.job_steps < 24:
            if RANK == 3 and pace == "quorum" and own_steps:  # a third of the other island's speed, on any machine
                eventually(Path(sys.argv[1], f"{kind} {pace} {min(3 * own_steps, 24)}").exists)
            step(own_steps := own_steps + 1)
            if RANK == 0:
                Path(sys.argv[1], f"{kind} {pace} {own_steps}").touch()
            dist.all_gather_object(of_machine := [None] * 2, (optimizer.job_steps, weights()), MESH.get_group("shard"))
            torch.testing.assert_close(*of_machine, rtol=0, atol=0)
        assert (own_steps < 24) == (RANK > 1 and pace == "quorum")
        optimizer.finish()
        assert_same_on_all_ranks([weights()])


run_checks(globals(), RANK)
