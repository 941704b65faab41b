"""DDP and HSDP on 2 machines of 2 ranks, under `psrt exec --pace 4,fragments=2,delay=1`."""

import copy
import dataclasses
import gc
import io
import itertools
import json
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import logged, run_checks
from models import assert_same_on_all_ranks, batch, loss_of, mlp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import psrt
import psrt.torch as ps
from psrt.sync.tuner import Tuner
from psrt.torch._synchronizer.synchronizer import owner_of
from psrt.torch._tuning.survey import Survey

dist.init_process_group("gloo")
RANK, FOLDER = dist.get_rank(), Path(sys.argv[1])
MESH = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
MACHINES = (0, 1), (2, 3)


def ddp(network):
    return nn.parallel.DistributedDataParallel(network)


def hsdp(network):
    return fully_shard(network, mesh=MESH)


def blocking(network):
    return ps.DistributedDataParallel(network, pace=ps.LocalSteps(3))


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def weights(model):
    return [whole(value) for value in model.state_dict().values()]


def train(model, optimizers, steps):
    for step in steps:
        output = model(batch(step, RANK))
        for each in optimizers or [model]:  # after an evaluation, FSDP's model holds other parameters
            each.zero_grad()
        loss_of(output).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for optimizer in optimizers:
            optimizer.step()


def adams(model, count=1):
    return [torch.optim.Adam(list(model.parameters())[first::count], 0.01) for first in range(count)]


def by_hand(steps, period):
    """Each machine clips the mean of its ranks' gradients. Yields the last round's weights after each step."""
    replicas, shown = [mlp(), mlp()], weights(mlp())
    optimizers = [adams(replica)[0] for replica in replicas]
    for step in range(steps):
        for replica, optimizer, ranks in zip(replicas, optimizers, MACHINES, strict=True):
            optimizer.zero_grad()
            (sum(loss_of(replica(batch(step, rank))) for rank in ranks) / 2).backward()
            nn.utils.clip_grad_norm_(replica.parameters(), 0.5)
            optimizer.step()
        if (step + 1) % period == 0 or step + 1 == steps:
            shown = [(one + other) / 2 for one, other in zip(*map(weights, replicas), strict=True)]
            for replica in replicas:
                replica.load_state_dict(dict(zip(replica.state_dict(), shown, strict=True)))
        yield shown


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def check_machines_average_inside_and_show_the_last_round():
    for wrap, optimizers in ((ddp, 1), (ddp, 2), (hsdp, 1)):
        ps.register_hook(model := wrap(mlp()), pace=ps.LocalSteps(3))
        optimizers = adams(model, optimizers)
        for step, expected in enumerate(by_hand(8, 3)):
            train(model, optimizers, [step])
            if step == 7:
                ps.finish(model)
            assert_close(weights(model), expected)
            with torch.no_grad():
                assert_same_on_all_ranks([model.eval()(batch(0, 0))])
            model.train()


def check_looking_at_the_model_on_one_rank_changes_nothing():
    def look(model):
        backup = copy.deepcopy(model.state_dict())
        model.module.eval()(batch(0, 0))
        model.load_state_dict({name: torch.zeros_like(value) for name, value in backup.items()})
        model.load_state_dict(backup)
        model.train()
        return list(backup.values())

    results = []
    for looks in (False, True):
        optimizer = adams(model := ddp(mlp()))[0]
        for step in range(9):
            before = weights(model)
            with model.no_sync():
                loss_of(model(batch(step, RANK))).backward()
            if looks and RANK == 0:
                torch.testing.assert_close(look(model), before, rtol=0, atol=0)
            loss_of(model(batch(step + 50, RANK))).backward()
            optimizer.step(), optimizer.zero_grad()
            if looks and RANK == 0:
                look(model)
        ps.finish(model)
        results.append(weights(model))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def check_a_model_that_trains_in_eval_mode_or_in_a_closure_trains_its_own_weights():
    optimizer = adams(model := blocking(mlp()).eval())[0]
    for step in range(6):
        optimizer.step(lambda step=step: train(model, [], [step]))
    assert_close(weights(model), list(by_hand(6, 3))[-1])


class Counter(nn.Module):
    """Element m of each weight rises by 1 with each step of machine m."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList(torch.zeros(2, dtype=torch.float64) for _ in "ab")

    def forward(self, factor=1.0):
        return -sum(weight[RANK // 2] for weight in self.weights) * factor


def count(model, optimizer, steps):
    for _ in range(steps):
        model(1.0).backward()
        optimizer.step(), optimizer.zero_grad()


def counter(wrap):
    return (model := wrap(Counter())), torch.optim.SGD(model.parameters(), 1.0)


def check_a_checkpoint_of_rank_0_or_of_all_resumes_with_every_step():
    def file_of_rank_0(saved, resumed):
        file = io.BytesIO()
        if RANK == 0:
            torch.save([each.state_dict() for each in saved], file)
        for each, state in zip(resumed, torch.load(io.BytesIO(ps.broadcast_object(file.getvalue()))), strict=True):
            each.load_state_dict(state)

    def distributed(saved, resumed):
        folder = FOLDER / f"checkpoint of {type(saved[0]).__name__}"
        dcp.save(dict(zip("mo", get_state_dict(*saved), strict=True)), checkpoint_id=folder)
        dcp.load(state := dict(zip("mo", get_state_dict(*resumed), strict=True)), checkpoint_id=folder)
        set_state_dict(*resumed, model_state_dict=state["m"], optim_state_dict=state["o"])

    def own(network):
        return ps.DistributedDataParallel(network)

    for wrap, carry_over in ((ddp, file_of_rank_0), (own, file_of_rank_0), (ddp, distributed), (hsdp, distributed)):
        count(*(saved := counter(wrap)), 6)  # one fragment is back from step 2 and under way, the other back from 4
        carry_over(saved, resumed := counter(wrap))
        count(*resumed, 5)
        ps.finish(resumed[0])
        totals = torch.stack(weights(resumed[0]))
        assert totals.min() >= (2 + 5) / 2, totals
        assert wrap is hsdp or totals.sum(1).tolist() == [11, 11], totals  # shards may come from different machines


def check_weights_that_all_ranks_load_replace_the_unsent_steps():
    count(*(pair := counter(ddp)), 6)
    pair[0].load_state_dict({name: torch.full_like(value, 100) for name, value in pair[0].state_dict().items()})
    count(*pair, 4)
    ps.finish(pair[0])
    assert torch.stack(weights(pair[0])).tolist() == [[102, 102]] * 2


def check_a_clamp_after_the_step_holds():
    model, optimizer = counter(ddp)
    for _ in range(24):
        count(model, optimizer, 1)
        for parameter in model.parameters():
            parameter.data.clamp_(max=3)
    assert torch.stack(weights(model)).tolist() == [[3, 3]] * 2
    assert -model(1.0) <= 2 * (3 + 2 * 4)  # its own weights are within two periods of that


def check_an_overflow_on_one_machine_skips_its_step_alone():
    model, scaler = ddp(Counter().float()), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), 1.0, fused=True)
    for step in range(8):
        scaler.scale(model(torch.inf if (step, RANK) == (2, 0) else 1.0)).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        dist.barrier()
    ps.finish(model)
    assert scaler.get_scale() == (2.0 if RANK < 2 else 4.0)
    assert all(weight.sum().item() == pytest.approx(8) and weight[0] < weight[1] for weight in weights(model))


def check_other_weights_may_be_swapped_in_between_the_passes_of_a_step():
    def evaluate(model, order):
        backup = []
        for action in order.split():
            for index, parameter in enumerate(model.parameters()):
                if action == "swap":
                    backup.append(parameter.detach().clone())
                    parameter.data.fill_(-100)
                elif action == "restore":
                    parameter.data.copy_(backup[index])
            if action in ("eval", "train"):
                model.train(action == "train")
            with torch.no_grad():
                assert action != "look" or model(1.0) == 200

    results = []
    for order in ("", "swap eval look restore train", "swap eval look train restore", "eval swap look train restore"):
        count(*(pair := counter(ddp)), 7)
        with pair[0].no_sync():
            pair[0](1.0).backward()
        evaluate(pair[0], order)
        count(*pair, 9)
        ps.finish(pair[0])
        results.append(torch.stack(weights(pair[0])).tolist())
    assert results == [[[8.5, 8.5]] * 2] * 4


def check_an_evaluation_of_the_same_weights_again_is_pointed_out():
    for period, warnings in ((2, 0), (8, 1)):
        ps.register_hook(model := ddp(Counter()), pace=ps.LocalSteps(period))
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with logged() as lines:
            for _ in range(4):
                count(model.train(), optimizer, 2)
                with torch.no_grad():
                    model.eval()(1.0), model(1.0)
        assert sum("sees the same weights" in line for line in lines) == warnings * (RANK == 0)


def check_a_reset_reaches_the_next_pass():
    model, optimizer = counter(ddp)
    count(model, optimizer, 7)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 100)
    assert -2 * (100 + 7) <= model(1.0) <= -2 * 100


def check_a_part_of_the_model_runs_on_its_own_weights():
    model, optimizer = counter(ddp)
    count(model, optimizer, 4)
    with torch.no_grad():
        shown = model.module(1.0)
    assert model.module(1.0) == model(1.0) < shown


def check_a_gans_weights_are_the_same_between_iterations():
    (generator, of_generator), (critic, of_critic) = counter(ddp), counter(ddp)
    for _ in range(6):
        count(critic, of_critic, 1)
        (generator(1.0) + critic(1.0)).backward()
        of_generator.step(), of_generator.zero_grad(), critic.zero_grad()
        assert_same_on_all_ranks([parameter.detach() for parameter in (*generator.parameters(), *critic.parameters())])
    ps.finish(critic)
    assert torch.stack(weights(critic)).tolist() == [[3, 3]] * 2


def check_optimizers_may_take_turns_with_the_others_parameters_frozen():
    model = nn.parallel.DistributedDataParallel(Counter(), find_unused_parameters=True)
    turns = [(torch.optim.SGD([own], 1.0), other) for own, other in itertools.permutations(model.parameters())]
    for optimizer, other in turns * 6:
        other.requires_grad_(False)
        count(model, optimizer, 1)
        other.requires_grad_(True)
    ps.finish(model)
    assert torch.stack(weights(model)).tolist() == [[3, 3]] * 2


def check_a_new_wrapper_keeps_the_steps_under_the_last():
    model, optimizer = counter(ddp)
    count(model, optimizer, 8)
    network = model.module
    del model
    gc.collect()
    count(model := ddp(network), optimizer, 8)
    ps.finish(model)
    assert torch.stack(weights(model)).tolist() == [[8, 8]] * 2


def check_a_step_that_one_machine_skips_counts_towards_the_period():
    for wrap in (ddp, blocking):  # that one's round at the sixth step waits for ranks that are in Gloo's barrier
        model, optimizer = counter(wrap)
        for step in range(14):
            model(torch.inf if RANK == 0 and step in (3, 5, 9) else 1.0).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1e9).isfinite():
                optimizer.step()
            optimizer.zero_grad()
            dist.barrier()
        assert_same_on_all_ranks(weights(model))
        ps.finish(model)
        assert all(weight.sum().item() == pytest.approx(14) for weight in weights(model)), weights(model)


def check_training_recovers_from_nan_weights():
    for rolls_back in (False, True):
        count(*(pair := counter(ddp)), 7)
        saved = copy.deepcopy(pair[0].state_dict())
        pair[0](torch.nan).backward()
        pair[1].step(), pair[1].zero_grad()
        pair[0].load_state_dict(saved) if rolls_back else count(*pair, 4)
        assert pair[0](1.0).isfinite()


def check_one_rank_may_reload_weights_that_the_script_clamps():
    model, optimizer = counter(ddp)
    for step in range(12):
        count(model, optimizer, 1)
        for parameter in model.parameters():
            parameter.data.clamp_(max=0.5)
        if (step, RANK) == (5, 0):
            model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert torch.stack(weights(model)).tolist() == [[0.5, 0.5]] * 2


class WithMasters(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            master = self.state[parameter].setdefault("master", parameter.detach().float())
            parameter.data.copy_(master.sub_(parameter.grad))


def check_an_optimizers_master_weights_follow_the_rounds():
    model = ddp(Counter().bfloat16())
    count(model, optimizer := WithMasters(model.parameters()), 16)
    ps.finish(model)
    masters = [state["master"].tolist() for state in optimizer.state.values()]
    assert masters == torch.stack(weights(model)).tolist() == [[8, 8]] * 2


def link_of(bandwidth):
    measure = Survey.network

    def network(survey):
        cluster, hardware = measure(survey)
        return dataclasses.replace(cluster, bandwidth=bandwidth), hardware

    return mock.patch.object(Survey, "network", network)


def check_autos_period_grows_with_the_run():
    control = ps.register_hook(model := ddp(mlp()), pace="auto")
    optimizers, periods = adams(model), []
    with link_of(1e3), mock.patch.object(Tuner, "wants_survey", lambda *_: False):
        for steps in (10, 210):
            train(model, optimizers, range(steps))
            periods.append(control._synchronizer.pacer.planned.steps)
    assert 16 < periods[0] <= 32 < periods[1] <= 110, periods


def check_training_passes_broadcast_no_buffers():
    model = ddp(nn.Sequential(mlp(), nn.BatchNorm1d(mlp()(batch(0)).shape[1])))
    with mock.patch.object(model, "_sync_buffers", wraps=model._sync_buffers) as broadcast:
        train(model, adams(model), range(5))
        assert broadcast.call_count == 1  # before psrt attached
    ps.finish(model)
    assert_same_on_all_ranks(list(model.buffers()))
    train(model, adams(model), range(2))
    with torch.no_grad():
        assert_same_on_all_ranks([model.eval()(batch(0, 0))])


def check_auto_follows_the_link_into_lockstep_and_out():
    link, measure = {"bandwidth": 1e13, "latency": 0.0}, Survey.network

    def network(survey):
        cluster, hardware = measure(survey)
        return dataclasses.replace(cluster, **link), dataclasses.replace(hardware, transport_rate=1e13)

    def slowly(steps):
        for step in range(steps):
            time.sleep(0.05)
            train(model, optimizers, [step])

    for wrap in (ddp, hsdp):
        ps.register_hook(model := wrap(mlp(width=256)), "auto", pace="auto")
        optimizers, owner = adams(model), owner_of(next(model.parameters()))
        with mock.patch.object(Survey, "network", network), mock.patch("psrt.sync.tuner._PATIENCE", 1e9):
            link["bandwidth"] = 1e13
            slowly(6)
            assert owner.in_lockstep
            assert_same_on_all_ranks([whole(value) for p in model.parameters() for value in (p, p.grad)])
            link["bandwidth"] = 1e5
            slowly(8)
            assert not owner.in_lockstep
            assert_same_on_all_ranks(weights(model))
        ps.finish(model)


def check_lockstep_on_a_slow_link_names_the_flag():
    model = ps.DistributedDataParallel(mlp(width=256), compression="auto", pace="lockstep")
    with link_of(1e5), logged() as lines:
        train(model, adams(model), range(8))
    assert sum("try --pace auto" in line for line in lines) == (RANK == 0)


def check_a_plan_of_lockstep_gives_ddps_weights():
    tensors = [{"name": name, "elements": p.numel(), "codec": "none"} for name, p in mlp().named_parameters()]
    plan = {"format": "psrt-plan", "version": 1, "tensors": tensors, "pace": {"steps": 1, "lockstep": True}}
    (path := FOLDER / f"{RANK}.plan.json").write_text(json.dumps(plan))
    models = [ps.DistributedDataParallel(mlp(), pace=pace) for pace in (path, "lockstep")]
    for model in models:
        train(model, adams(model), range(4))
    torch.testing.assert_close(*map(weights, models), rtol=0, atol=0)


def check_scripts_that_a_pace_cannot_follow_are_refused():
    model = ddp(mlp())
    with pytest.raises(psrt.SetupError, match="ZeroRedundancyOptimizer"):
        train(model, [ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)], [0])
    train(model := ddp(mlp()), [], [0])
    for parameter in model.parameters():
        parameter.data -= parameter.grad
    with pytest.raises(psrt.SetupError, match="have changed without one"):
        train(model, [], [1])
    model = ddp(Counter())
    first, second = model.parameters()
    optimizer = torch.optim.SGD([first], 1.0)
    with pytest.raises(psrt.SetupError, match="not in the same way on every machine"):
        for _ in range(12):
            count(model, optimizer, 1)
            second.data -= second.grad


run_checks(globals(), RANK)
