"""What rounds add up to on 4 machines, with workers that are slow, idle, paused or resumed."""

import copy
import gc
import io
import json
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import eventually, logged
from models import assert_same_on_all_ranks, batch, loss_of, mlp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import psrt
import psrt.torch as ps

ps.init()
RANK, SIZE, FOLDER = ps.rank(), ps.size(), Path(sys.argv[1])
IS_SLOW, CHANCE = RANK == SIZE - 1, random.Random(RANK)
G = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
TOPK = "topk:ratio=0.05"


def averaging(steps, **settings):
    return ps.LocalSteps(steps, lr=1, momentum=0, **settings)


class Climb:
    """Each step raises each weight by `rise`."""

    def __init__(self, pace, compression=None, rise=G, count=1):
        self.rise, self.model = rise, nn.ParameterList(torch.zeros_like(rise) for _ in range(count))
        plain = torch.optim.SGD(self.model.parameters(), 1.0)
        self.optimizer = ps.DistributedOptimizer(plain, self.model.named_parameters(), compression, pace=pace)

    def steps(self, count, factor=1, pause=0):
        for _ in range(count):
            time.sleep(pause)
            for weight in self.model:
                weight.grad = -factor * self.rise
            self.optimizer.step()
            self.optimizer.zero_grad()

    def assert_rose_by(self, least, most):
        """By a whole number of steps, once the residuals are sent."""
        self.optimizer.set_compression("none")
        self.steps(1, factor=0)
        self.optimizer.finish()
        assert_same_on_all_ranks(self.model)
        for weight in self.model:
            steps = ((weight * G).sum() / G.square().sum()).item()
            right = min(max(round(steps), least), most) * G
            error = (weight - right).norm() / right.norm()
            assert error < 1e-5, f"{error:.1%} off: {steps:.2f} steps for {least} to {most}"


def one_rank_goes_on(pace, codec):
    climb = Climb(pace, codec)
    climb.steps(104 if RANK == 0 else 100)
    climb.optimizer.finish()
    climb.assert_rose_by(104, 104)


def check_local_steps_with_topk_weigh_idle_workers_residuals():
    one_rank_goes_on(averaging(2), TOPK)


def check_local_steps_with_powersgd_weigh_idle_workers_residuals():
    one_rank_goes_on(averaging(2), "powersgd")


def check_first_k_with_topk_weighs_idle_workers_residuals():
    one_rank_goes_on(ps.FirstK(SIZE), TOPK)


def check_first_k_with_powersgd_weighs_idle_workers_residuals():
    one_rank_goes_on(ps.FirstK(SIZE), "powersgd")


def race(climb, counter, end, pause):
    """Returns the job's count after finish()."""
    own = 0
    while getattr(climb.optimizer, counter) < end:
        climb.steps(1, pause=pause())
        own += 1
    climb.optimizer.finish()
    counts, taken = ps.allgather(torch.tensor([[getattr(climb.optimizer, counter), own]])).T.tolist()
    assert taken[-1] < 0.8 * max(counts), f"the slow worker kept up: {taken}"
    return max(counts)


def one_is_slow():
    return 0.06 if IS_SLOW else 0.01


def check_first_k_with_a_slow_worker_moves_one_step_in_each_round():
    climb = Climb(ps.FirstK(SIZE - 1), TOPK)
    rounds = race(climb, "rounds", 40, one_is_slow)
    climb.assert_rose_by(rounds, rounds)


def check_a_quorum_with_a_slow_worker_moves_by_the_jobs_steps():
    climb = Climb(averaging(2, quorum=SIZE - 1), TOPK)
    steps = race(climb, "job_steps", 40, one_is_slow)
    climb.assert_rose_by(steps, steps + SIZE - 1)  # a late worker's last steps may count as one more


def stalls():
    return 0.15 if CHANCE.random() < 0.05 + 0.1 * IS_SLOW else 0.002


def check_a_quorum_moves_by_the_jobs_steps_when_workers_stall():
    climb = Climb(averaging(8, quorum=2))
    steps = race(climb, "job_steps", 160, stalls)
    climb.assert_rose_by(steps, steps + SIZE - 1)


def check_a_streaming_quorum_does_not_overshoot_when_workers_stall():
    climb = Climb(averaging(8, fragments=2, delay=2, quorum=2), count=2)
    steps = race(climb, "job_steps", 160, stalls)
    climb.assert_rose_by(steps // 2, steps + SIZE - 1)  # where the lead changes, no worker took all of a round's steps


def replicas_agree_under_first_k(model, loss, after_step):
    optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.5), pace=ps.FirstK(2))
    for step in range(4 if IS_SLOW else 12):
        time.sleep(one_is_slow())
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
        after_step()
    optimizer.finish()
    replicas = ps.allgather(model.weight.detach()[None])
    assert (replicas == replicas[0]).all(), f"{(replicas - replicas[0]).abs().max() / replicas.abs().max():.0%} apart"


def check_first_k_ends_with_identical_replicas_though_the_script_clamps():
    model = nn.Linear(8, 4, bias=False)
    replicas_agree_under_first_k(model, lambda step: model(batch(step)).sum(), lambda: model.weight.data.clamp_(-1, 1))


def check_first_k_ends_with_identical_replicas_though_an_embedding_has_a_max_norm():
    model = nn.Embedding(8, 8, max_norm=1)
    rows = torch.arange(RANK, RANK + 4)
    replicas_agree_under_first_k(model, lambda step: (model(rows) * batch(step)).sum(), lambda: None)


def train(model, optimizer, steps):
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model(batch(step))).backward()
        optimizer.step()


def check_first_k_makes_unequal_optimizer_states_equal_or_refuses_them():
    model = mlp()
    train(model, optimizer := torch.optim.Adam(model.parameters(), 0.01), 1 + RANK)
    try:
        train(model, ps.DistributedOptimizer(optimizer, pace=ps.FirstK(2)), 4)
    except psrt.SetupError as error:
        assert "state" in str(error)
        return
    optimizer.finish()
    assert_same_on_all_ranks([*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())])


def good_weights_end_a_nan(pace, codec, finishes):
    climb = Climb(pace, codec)
    good = copy.deepcopy(climb.model.state_dict())
    climb.steps(2)
    with logged() as lines:
        climb.steps(2, factor=torch.nan if RANK == 1 else 1)
    if finishes:
        climb.optimizer.finish()
    climb.model.load_state_dict(good)
    climb.steps(6)
    climb.optimizer.finish()
    assert_same_on_all_ranks([climb.model[0].nan_to_num()])
    assert any("has NaN or infinite values" in line for line in lines) == (RANK == 1)
    assert climb.model[0].isfinite().all(), f"{codec}: {climb.model[0].isnan().float().mean():.0%} are NaN"
    assert (climb.model[0] * G).sum() > 0, "training has stopped"


def check_local_steps_forget_a_nan_when_weights_are_loaded_after_finish():
    for codec in (TOPK, "sparseloco"):
        good_weights_end_a_nan(averaging(2), codec, finishes=True)


def check_local_steps_forget_a_nan_when_weights_are_loaded_in_a_run():
    for codec in (TOPK, "sparseloco"):
        good_weights_end_a_nan(averaging(2), codec, finishes=False)


def check_outer_momentum_forgets_a_nan_when_weights_are_loaded_after_finish():
    good_weights_end_a_nan(ps.LocalSteps(2, lr=0.5, momentum=0.5), TOPK, finishes=True)


def check_outer_momentum_forgets_a_nan_when_weights_are_loaded_in_a_run():
    good_weights_end_a_nan(ps.LocalSteps(2, lr=0.5, momentum=0.5), TOPK, finishes=False)


def check_first_k_forgets_a_nan_when_weights_are_loaded():
    good_weights_end_a_nan(ps.FirstK(2), TOPK, finishes=True)


def check_async_forgets_a_nan_when_weights_are_loaded():
    good_weights_end_a_nan(ps.Async(), TOPK, finishes=True)


class Cooling(torch.optim.Optimizer):
    """Keeps a running number in its parameter group, as Prodigy and schedule-free optimizers do."""

    def __init__(self, parameters, heat=1.0):
        super().__init__(parameters, {"lr": 0.1, "heat": heat})

    def step(self):
        (group,) = self.param_groups
        group["heat"] *= 0.8
        for parameter in group["params"]:
            parameter.data -= group["lr"] * group["heat"] * parameter.grad


def cools_as_under_ddp(pace, heat=1.0):
    reference, model = nn.parallel.DistributedDataParallel(mlp()), mlp()
    train(reference, plain := Cooling(reference.parameters()), 12)
    optimizer = ps.DistributedOptimizer(Cooling(model.parameters(), heat), model.named_parameters(), pace=pace)
    train(model, optimizer, 12)
    optimizer.finish()
    heat, right = (each.param_groups[0]["heat"] for each in (optimizer, plain))
    assert abs(heat - right) < 1e-6, (heat, right)
    torch.testing.assert_close(model.state_dict(), reference.module.state_dict())


def check_lockstep_keeps_an_optimizers_running_number():
    tensors = [{"name": name, "elements": p.numel(), "codec": "none"} for name, p in mlp().named_parameters()]
    plan = {"format": "psrt-plan", "version": 1, "tensors": tensors, "pace": {"steps": 1, "lockstep": True}}
    (path := FOLDER / f"lockstep {RANK}.plan.json").write_text(json.dumps(plan))
    cools_as_under_ddp(path, 0.5 if RANK else 1.0)  # local steps leave them unequal, and lockstep takes rank 0's


def check_first_k_keeps_an_optimizers_running_number():
    cools_as_under_ddp(ps.FirstK(SIZE))


def check_first_k_keeps_a_running_number_through_missed_rounds():
    weight = nn.Parameter(torch.zeros((), dtype=torch.float64))
    optimizer = ps.DistributedOptimizer(Cooling([weight]), pace=ps.FirstK(2))
    for _ in range(12):
        time.sleep(one_is_slow())
        weight.grad = -torch.ones_like(weight)
        optimizer.step()
    optimizer.finish()
    heats = [0.8**number for number in range(1, optimizer.rounds + 1)]
    assert len(heats) > 12
    torch.testing.assert_close([optimizer.param_groups[0]["heat"], weight.item()], [heats[-1], 0.1 * sum(heats)])


def check_ranks_under_ddp_are_one_worker_after_gc_freeze():
    pair, _ = dist.new_subgroups(2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(SIZE, 1, bias=False).double(), process_group=pair)
    nn.init.zeros_(model.module.weight)
    gc.freeze()
    try:
        optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 1.0), pace=averaging(2, quorum=2))
        for step in range(2):
            time.sleep(0.5 * step * (RANK >= 2))  # the first pair alone is no quorum
            optimizer.zero_grad()
            model(-torch.eye(SIZE, dtype=torch.float64)[RANK]).backward()
            optimizer.step()
        after_a_round = model.module.weight[0].tolist()
        optimizer.finish()
    finally:
        gc.unfreeze()
    assert after_a_round == [2 / SIZE] * SIZE, after_a_round


def live_bytes():
    gc.collect()
    storages = (found.untyped_storage() for found in gc.get_objects() if type(found) in (torch.Tensor, nn.Parameter))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def check_a_paused_worker_keeps_at_most_3_copies_of_the_model():
    rise, ahead = torch.ones(256, 1024), FOLDER / "ahead"
    before, copies = live_bytes(), 0
    climb = Climb(averaging(2, quorum=SIZE - 1), rise=rise)
    climb.steps(1)
    if IS_SLOW:
        eventually(ahead.exists)
        time.sleep(0.5)
        copies = (live_bytes() - before) / rise.nbytes - 1
    else:
        climb.steps(13)
        ahead.touch()
        climb.steps(26)
    climb.optimizer.finish()
    assert_same_on_all_ranks(climb.model)
    assert copies < 3.05, f"{copies:.1f} copies besides the parameters"


def checkpoint_holds_every_workers_rounds(carry_over):
    """Element r counts rank r's steps. One fragment leaves at steps 2 and 6, the other at 4, and each takes 2."""
    pace, rise = averaging(4, fragments=2, delay=2), torch.eye(SIZE, dtype=torch.float64)[RANK]
    saved, resumed = Climb(pace, rise=rise, count=2), Climb(pace, rise=rise, count=2)
    saved.steps(7)
    carry_over(saved, resumed)
    saved.optimizer.finish()
    resumed.steps(5)
    resumed.optimizer.finish()
    assert_same_on_all_ranks(resumed.model)
    kept = sorted(((SIZE * weight - 5).tolist() for weight in resumed.model), key=min)
    assert min(kept[0]) > 4 - 1e-9 and min(kept[1]) > 6 - 1e-9, kept
    assert all(abs(weight.sum() - resumed.optimizer.job_steps) < 1e-9 for weight in resumed.model), kept


def check_rank_0s_file_holds_every_workers_rounds():
    def carry_over(saved, resumed):
        file = io.BytesIO()
        if RANK == 0:
            torch.save([saved.model.state_dict(), saved.optimizer.state_dict()], file)
        weights, state = torch.load(io.BytesIO(ps.broadcast_object(file.getvalue())))
        resumed.model.load_state_dict(weights), resumed.optimizer.load_state_dict(state)

    checkpoint_holds_every_workers_rounds(carry_over)


def check_a_distributed_checkpoint_holds_every_workers_rounds():
    def state_of(climb):
        return dict(zip(("model", "optimizer"), get_state_dict(climb.model, climb.optimizer), strict=True))

    def carry_over(saved, resumed):
        dcp.save(state_of(saved), checkpoint_id=FOLDER / "checkpoint")
        dcp.load(state := state_of(resumed), checkpoint_id=FOLDER / "checkpoint")
        model, optimizer = resumed.model, resumed.optimizer
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    checkpoint_holds_every_workers_rounds(carry_over)
