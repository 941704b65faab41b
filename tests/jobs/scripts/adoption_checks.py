"""Runs under `psrt exec --compression topk:ratio=0.1`, on two machines of two ranks."""

import copy
import datetime
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import logged, run_checks
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import psrt.torch as ps
from psrt import SetupError
from psrt.torch import _compat
from psrt.torch._adoption import watching

SPEC = "topk:ratio=0.1"
dist.init_process_group("gloo", timeout=datetime.timedelta(hours=3))
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(256, 128), nn.Tanh(), nn.Linear(128, 256))


def sharded():
    return fully_shard(network(), mesh=mesh)


def stock():
    return DistributedDataParallel(network())


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-2)


def train(model, optimizer, steps, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in steps:
        inputs = torch.randn(8, 256, generator=torch.Generator().manual_seed(100 * step + rank))
        scaler.scale(nn.functional.mse_loss(model(inputs), inputs)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p.detach().clone() for p in model.parameters()]


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def assert_said(lines, *parts):
    assert rank or all(any(part in line for line in lines) for part in parts), lines


def sent_by(model, optimizer):
    before = ps.stats()
    train(model, optimizer, range(2))
    return (ps.stats() - before).steps


def check_the_optimizer_and_the_scaler_are_found_as_if_attached():
    for make in (stock, sharded):
        results = []
        for is_explicit in (True, False):
            model, scaler = make(), torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
            optimizer = adam(model)
            with logged() as lines:
                if is_explicit:
                    ps.register_hook(model, SPEC).attach(optimizer, scaler)
                results.append(train(model, optimizer, range(8), scaler))
        assert_same(*results)
        assert_said(lines, "attached to ", "found its Adam", "found its GradScaler", "compressing 2 of 4")


def check_momentum_in_both_the_codec_and_the_found_optimizer_is_refused():
    watching.adopt(model := stock(), "topk:momentum=0.9")
    with pytest.raises(SetupError, match="both apply momentum"):
        train(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), range(1))


def check_a_scripts_own_hook_stays_and_is_named():
    for name, register in {
        "fp16_compress_hook": lambda model: model.register_comm_hook(None, default_hooks.fp16_compress_hook),
        "ALLREDUCE": lambda model: model._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE),
    }.items():
        with logged() as lines:
            register(model := stock())
            assert sent_by(model, adam(model)) == 0
        assert_said(lines, "not attached to DistributedDataParallel(Sequential)", name)


def check_a_model_that_is_sharded_over_all_ranks_is_left_to_torch_for_a_codec_with_feedback():
    with logged() as lines:
        model = fully_shard(network(), mesh=init_device_mesh("cpu", (4,)))
        assert sent_by(model, adam(model)) == 0
    assert_said(lines, "not attached to FSDPSequential", "has feedback")


def check_other_forms_of_ddp_are_found():
    on_machines = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0]
    for model in (
        replicate(network()),
        torch.compile(stock(), backend="eager"),
        DistributedDataParallel(network(), process_group=on_machines, static_graph=True),
    ):
        assert sent_by(model, adam(model)) == 2


def check_a_rank_without_batches_joins():
    model, scaler = stock(), torch.amp.GradScaler("cpu", growth_interval=2)
    with model.join():
        train(model, adam(model), range(7 * bool(rank)), scaler)
    weights = ps.allgather(model.module[0].weight.detach()[None])
    assert (weights == weights[0]).all() and not torch.equal(weights[0], network()[0].weight)


def check_join_divides_by_the_ranks_that_still_train():
    model, seen = DistributedDataParallel(nn.Linear(1, 1, bias=False)), []
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + rank):
            model.zero_grad()
            model(torch.ones(1)).backward()
            seen.append(model.module.weight.grad.item())
    assert seen == pytest.approx([1] * (1 + rank))


def check_a_second_wrapper_takes_over_while_the_first_lives():
    first = stock()
    train(first, optimizer := adam(first), range(2))
    assert sent_by(DistributedDataParallel(first.module), optimizer) == 2
    assert b"psrt" not in pickle.dumps(first)


def check_a_late_builtin_comm_hook_takes_over():
    train(model := stock(), optimizer := adam(model), range(1))
    with logged() as lines:
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
        assert sent_by(model, optimizer) == 0
    assert_said(lines, "its own comm hook, fp16_compress_hook")


def check_replicas_inside_a_machine_are_left_alone():
    across = dist.device_mesh.DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard"))
    with logged() as lines:
        assert sent_by(model := fully_shard(network(), mesh=across), adam(model)) == 0
    assert_said(lines, "its replicas share a machine")


def check_a_sharded_model_with_its_own_hook_is_left_alone():
    (model := sharded()).set_all_reduce_hook(lambda gradient: None)
    with logged() as lines:
        assert sent_by(model, adam(model)) == 0
    assert_said(lines, "its own all-reduce hook")


def check_ignored_parameters_may_differ_between_ranks():
    module = network()
    module.experts = nn.ParameterList(torch.zeros(2) for _ in range(1 + rank))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, [f"experts.{n}" for n in range(4)])
    assert DistributedDataParallel(module).module is module


def check_the_scripts_timeout_is_read():
    assert _compat.timeout_of(dist.group.WORLD) == 3 * 3600


def check_a_ranks_child_with_a_group_of_its_own_stays_out_of_the_job():
    group = "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)"
    step = "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))(torch.ones(1)).backward()"
    if rank == 0:
        code = f"import torch, torch.distributed as dist; {group}; {step}"
        done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
        assert done.returncode == 0 and "other ranks than the job" in done.stderr, done.stderr
    dist.barrier()


def check_only_the_weights_that_differ_are_broadcast():
    module, expected = network(), network(7)[2].weight
    if rank == 0:
        module[2].weight.data.copy_(expected)
    sent, broadcast = [], dist._broadcast_coalesced
    dist._broadcast_coalesced = lambda group, tensors, *rest: (sent.extend(tensors), broadcast(group, tensors, *rest))
    try:
        DistributedDataParallel(module)
    finally:
        dist._broadcast_coalesced = broadcast
    assert len(sent) == 1 and torch.equal(module[2].weight, expected)


def check_a_plain_checkpoint_resumes_bit_for_bit():
    model = stock()
    train(model, optimizer := adam(model), range(3))
    file = io.BytesIO()
    if rank == 0:
        torch.save([model.state_dict(), optimizer.state_dict()], file)
    saved, expected = ps.broadcast_object(file.getvalue()), train(model, optimizer, range(3, 6))
    for keeps_codec_state in (True, False):
        weights, state = torch.load(io.BytesIO(saved))
        assert "psrt" not in weights._metadata["module"]
        if not keeps_codec_state:
            del state["psrt"]
        (model := stock()).load_state_dict(weights)
        (optimizer := adam(model)).load_state_dict(state)
        assert all(map(torch.equal, train(model, optimizer, range(3, 6)), expected)) == keeps_codec_state


def check_version_1_numbers_an_optimizers_models_by_their_first_forward_pass():
    def chain():
        return (model := nn.Sequential(stock(), stock())), adam(model)

    train(*(pair := chain()), range(3))
    weights, state = copy.deepcopy([each.state_dict() for each in pair])
    expected, saved = train(*pair, range(3, 6)), state.pop("psrt")
    first, second = (saved["states"][index]["whole"]["codecs"] for index in "01")
    for own in ({"psrt": saved}, {"psrt_models": {"version": 1, "0": second, "1": first}}):
        model, optimizer = chain()
        model.load_state_dict(weights), optimizer.load_state_dict(copy.deepcopy(state | own))
        assert_same(train(model, optimizer, range(3, 6)), expected)


def check_a_checkpoint_that_has_been_written_is_not_collected_again():
    train(model := stock(), optimizer := adam(model), range(2))
    state = optimizer.state_dict()
    if rank == 0:
        torch.save(state, io.BytesIO())
    train(model, optimizer, [2])
    assert state["psrt"]["states"]["0"]["whole"].kept is None


def check_a_distributed_checkpoint_resumes_bit_for_bit():
    for make in (stock, sharded):
        model, path = make(), Path(sys.argv[1], make.__name__)
        train(model, optimizer := adam(model), range(3))
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=path)
        expected, model = train(model, optimizer, range(3, 6)), make()
        state = dict(zip("mo", get_state_dict(model, optimizer := adam(model)), strict=True))
        dcp.load(state, checkpoint_id=path)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert_same(train(model, optimizer, range(3, 6)), expected)


run_checks(globals(), rank)
dist.destroy_process_group()
