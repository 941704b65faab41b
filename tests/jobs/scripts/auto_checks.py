"""compression="auto" and the replay of plans. The checks replace the bandwidth that auto measures on loopback."""

import contextlib
import copy
import dataclasses
import json
import math
import os
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from checks import logged, run_checks
from models import assert_same_on_all_ranks, batch, loss_of, mlp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import psrt.torch as ps
from psrt import SetupError
from psrt.planner.plan import load_plan
from psrt.planner.profile import load_profile
from psrt.sync import tuner
from psrt.torch._runtime import sessions
from psrt.torch._tuning import auto, contest, survey

ps.init()
RANK, FOLDER, WIDTH = ps.rank(), Path(sys.argv[1]), 256
GLOO, (ALONE, _) = dist.new_group(backend="gloo"), dist.new_subgroups(1, backend="gloo")
SLOW, FAST, ONE_BIT = 1e6, 1e13, "rotate:bits=1"
link = {"bandwidth": SLOW}
measure_network = survey.Survey.network


def network(survey):
    cluster, hardware = measure_network(survey)
    return dataclasses.replace(cluster, **link), dataclasses.replace(hardware, transport_rate=FAST)


survey.Survey.network, survey._MAX_PROBE_BYTES = network, 1 << 19


class Training:
    def __init__(self, compression, wrapper="ddp", width=WIDTH, bandwidth=SLOW):
        link["bandwidth"] = bandwidth
        self.model = self.network = mlp(width=width)
        self.optimizer = self.control = torch.optim.SGD(self.network.parameters(), 0.1)
        if wrapper == "ddp":
            self.model = self.control = ps.DistributedDataParallel(self.network, compression=compression)
        elif wrapper == "hook":
            self.model = torch.nn.parallel.DistributedDataParallel(self.network, process_group=GLOO, bucket_cap_mb=0.01)
            self.control = ps.register_hook(self.model, compression)
        elif wrapper == "hsdp":
            ranks, names = [[rank] for rank in range(ps.size())], ("replicate", "shard")
            fully_shard(self.network, mesh=DeviceMesh.from_group([GLOO, ALONE], "cpu", ranks, mesh_dim_names=names))
            self.optimizer = torch.optim.SGD(self.network.parameters(), 0.1)
            self.control = ps.register_hook(self.network, compression)
        else:
            wrapper(self.optimizer, self.network.named_parameters(), compression)

    def run(self, steps):
        for step in range(steps):
            self.optimizer.zero_grad()
            loss_of(self.model(batch(step))).backward()
            self.optimizer.step()
        return self

    def codec(self):
        """Of the one large tensor, which every rank must agree on."""
        table = self.control._synchronizer.settle()
        (spec,) = set(ps.allgather_object(table.tensor(self.network[2].weight).codec))
        assert_same_on_all_ranks(self.network.parameters())
        return spec

    def ratio(self):
        before = ps.stats()
        self.run(1)
        moved = ps.stats() - before
        dense, sent = ps.push_pull(torch.tensor([moved.dense_bytes_sent, moved.bytes_sent], dtype=torch.float64))
        return float(dense / sent)


def check_auto_switches_every_rank_after_seven_steps():
    for wrapper in ("ddp", ps.DistributedOptimizer):
        training = Training("auto", wrapper).run(6)
        assert training.codec() == "none"
        with pytest.raises(SetupError, match="has not planned yet"):
            training.control.save_plan(FOLDER / "early.json")
        assert training.run(1).codec() == ONE_BIT and training.ratio() > 5
    written = Path(os.environ["PSRT_PLAN_DIR"])
    plan, profile = load_plan(written / "model-0.plan.json"), load_profile(written / "model-0.profile.json")
    assert plan.codecs["2.weight"] == ONE_BIT and plan.predicted_seconds < plan.dense_seconds / 5
    assert (profile.cluster.machines, len(profile.tensors), profile.hardware.device) == (2, 6, "cpu")


def check_auto_leaves_a_fast_link_alone():
    training = Training("auto:slack=30%", bandwidth=FAST).run(8)
    training.control.save_profile(FOLDER / "fast.json")
    assert training.codec() == "none"


def check_auto_keeps_no_lossy_plan_that_the_clock_finds_no_faster():
    def delay(*_):
        time.sleep(0.1 * training.control._synchronizer.lockstep.was_lossy)

    training = Training("auto", bandwidth=1e8)
    training.optimizer.register_step_pre_hook(delay)
    with mock.patch.object(auto, "CHANCE", math.inf), logged() as lines:
        assert training.run(30).codec() == "none"
    assert RANK or ("lossy" in lines[1] and "leaves the gradients to psrt's exact exchange" in lines[-1]), lines


def check_auto_starts_compressed_only_where_a_dense_step_would_take_seconds():
    probe = survey.Survey._probe
    for rate, codec in ((1e5, "rotate"), (1e8, "none")):  # bytes a second, for a model of 1 MB
        with mock.patch.object(survey.Survey, "_probe", lambda s, n, rate=rate: (n / rate, probe(s, n)[1])):
            assert Training("auto", width=512).run(1).codec() == codec


def check_auto_sends_a_large_table_exactly_and_sparsely():
    for is_view in (False, True):
        link["bandwidth"], table = SLOW, torch.nn.Embedding(200_000, 16)
        model = ps.DistributedDataParallel(table, compression="auto", gradient_as_bucket_view=is_view)
        for step in range(8):
            ids, before = torch.randint(200_000, (ps.size(), 256), generator=torch.manual_seed(step)), ps.stats()
            model.zero_grad(), model(ids[RANK]).sum().backward()
        assert torch.equal(table.weight.grad[:, 0], ids.flatten().bincount(minlength=200_000) / ps.size())
        assert (ps.stats() - before).bytes_sent < 130_000


def check_auto_gives_each_optimizer_the_fewest_bits_that_it_bears():
    for kind, codec in ((torch.optim.AdamW, ONE_BIT), (torch.optim.RMSprop, "rotate:bits=4")):
        training = Training("auto")
        training.optimizer = kind(training.network.parameters(), 1e-3)
        assert training.run(7).codec() == codec


def check_auto_measures_how_much_the_ranks_agree_on_each_tensor():
    class Two(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.agrees, self.differs = (torch.nn.Parameter(torch.zeros(256, 256)) for _ in range(2))

        def forward(self, step):
            return (self.agrees * batch(step, 0, 256, 256) + self.differs * batch(step, RANK, 256, 256)).sum()

    link["bandwidth"], model = SLOW, ps.DistributedDataParallel(Two(), compression="auto")
    for step in range(7):
        model.zero_grad(), model(step).backward()
    model.save_profile(path := FOLDER / f"agreement {RANK}.json")
    found = {tensor.name: tensor.agreement for tensor in load_profile(path).tensors}
    assert found == pytest.approx({"agrees": 1, "differs": 0}, abs=0.02)


@contextlib.contextmanager
def impatience():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tuner, "_PATIENCE", 0), patch.setattr(tuner, "_PATIENCE_AFTER_DRIFT", 0)
        yield


def check_auto_plans_again_when_the_bandwidth_changes_and_hands_residuals_on():
    training = Training("auto:codec=topk,slack=30%").run(9)
    assert training.codec() == "topk" and any(ps.allgather_object(training.control.residual_ratios()))
    link["bandwidth"] = FAST
    with impatience():
        training.run(6)
    assert training.run(1).codec() == "none" and not any(training.control.residual_ratios().values())


def check_one_rank_seeing_a_new_roster_brings_all_to_a_survey():
    training = Training("auto:slack=30%", bandwidth=FAST).run(7)
    observer, link["bandwidth"] = sessions.current().engine.observer, SLOW
    if RANK == 1:
        observer.roster = observer.roster._replace()
    assert training.run(6).codec() == ONE_BIT


def check_a_checkpoint_brings_its_plan_to_a_new_auto_run():
    state = Training("auto:codec=topk").run(9).control.compression_state_dict()
    resumed = Training("auto:codec=topk")
    with pytest.raises(SetupError, match="has shape"):
        (other := Training("auto", width=200)).control.load_compression_state_dict(state)
    resumed.control.load_compression_state_dict(state)
    assert (other.codec(), resumed.codec(), resumed.run(8).codec()) == ("none", "topk", "topk")


def check_auto_waits_while_a_rank_has_joined():
    for steps in (3 if RANK == 0 else 10, 0 if RANK else 10):
        training = Training("auto")
        with training.model.join():
            training.run(steps)
        assert training.codec() == "none" and training.run(7).codec() == ONE_BIT

    training = Training("auto", ps.DistributedOptimizer).run(3 if RANK == 0 else 10)
    ps.broadcast_parameters(training.network.state_dict(), ps.join())
    assert training.codec() == "none" and training.run(7).codec() == ONE_BIT


def contested(compression, wrapper, stock_seconds, psrt_seconds, bandwidth=1e8):
    """Each way sleeps in its steps, and the loser longer than any machine's noise."""
    training = Training(compression, wrapper, bandwidth=bandwidth)
    training.delays, training.lossy_steps, owner = (
        {True: stock_seconds, False: psrt_seconds},
        0,
        training.control._synchronizer,
    )

    def delay(*_):
        training.lossy_steps += owner.lockstep.was_lossy
        time.sleep(training.delays[owner.source.stock.is_chosen] if owner.auto.plan else 0)

    training.optimizer.register_step_pre_hook(delay)
    with logged() as training.lines, mock.patch.object(auto, "CHANCE", math.inf):
        return training.run(30)


def check_auto_compresses_nothing_if_stock_is_as_fast_as_the_plan_promises():
    training = contested("auto", "hook", 0, 0, bandwidth=SLOW / 10)
    assert training.lossy_steps == 0 and sum("stays unused" in line for line in training.lines) == (RANK == 0)


def check_auto_keeps_whichever_is_faster_and_leaves_stock_when_that_slows_down():
    for wrapper, is_stock_slow in (("hook", True), ("hook", False), ("hsdp", False)):
        training = contested("auto", wrapper, 0.15, 0 if is_stock_slow else 0.25)
        words = "auto keeps its plan" if is_stock_slow else "auto leaves the gradients to the script's own all-reduce"
        assert sum(words in line for line in training.lines) == (RANK == 0), training.lines
        before = ps.stats()
        training.optimizer.zero_grad(), training.run(1)
        assert (sum(ps.allgather_object((ps.stats() - before).dense_bytes_sent)) > 10_000) == is_stock_slow
        if not is_stock_slow:
            training.optimizer.zero_grad(), loss_of(training.model(batch(0))).backward()
            alone = mlp(width=WIDTH)
            alone.load_state_dict({name: whole(p) for name, p in training.network.named_parameters()})
            (sum(loss_of(alone(batch(0, rank))) for rank in range(ps.size())) / ps.size()).backward()
            for own, expected in zip(training.network.parameters(), alone.parameters(), strict=True):
                torch.testing.assert_close(whole(own.grad), expected.grad)
    with pytest.MonkeyPatch.context() as patch, logged() as lines:
        patch.setattr(contest, "_STEPS_BETWEEN_LOOKS", 12)
        training.delays = {True: 0.5, False: 0}
        training.run(18)
    assert ["measures again" in lines[0], "auto chose" in lines[1]] == [True, True] if RANK == 0 else not lines


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check_residuals_are_paid_before_stock_takes_over_and_when_a_checkpoint_brings_them():
    def paid(training, scale=0.0):
        training.optimizer.zero_grad()
        (loss_of(training.model(batch(0))) * scale).backward()
        return bool(training.network[2].weight.grad.any())

    def save_on_rank_0(_):
        """As a signal's handler or a thread may, in the middle of backward."""
        if RANK == 0:
            copy.deepcopy(training.network.state_dict())

    training = Training("topk", "hook").run(3)
    ps.barrier(), (state := copy.deepcopy(training.network.state_dict())), ps.barrier()
    training = contested("auto:codec=topk", "hook", 0.15, 0.25)
    assert training.lossy_steps == 11
    assert not any(training.control.residual_ratios().values()) and not paid(training)
    saving = training.network[0].weight.register_hook(save_on_rank_0)
    assert not paid(training)
    saving.remove()
    training.network.load_state_dict(state)
    paid(training, float("inf"))
    assert paid(training) and not paid(training)
    training.control.set_compression("none")
    assert not paid(training)


def check_a_plan_replays_bit_for_bit():
    path = FOLDER / f"replay {RANK}.json"
    Training("auto").run(7).control.save_plan(path)
    weights = []
    for compression in (str(path), path, "none"):
        session = sessions.current()  # the same names and steps, as in a new process
        counters, counts, session.wrapper_counts["model"] = session.counters.copy(), session.wrapper_counts.copy(), 1000
        session.kept_steps.clear()
        weights.append(Training(compression).run(3).network[2].weight)
        session.counters, session.wrapper_counts = counters, counts
    assert torch.equal(weights[0], weights[1]) and not torch.equal(weights[0], weights[2])


def check_a_plan_that_does_not_fit_is_refused():
    path = FOLDER / f"misfit {RANK}.json"
    training = Training("fp16").run(1)
    training.control.save_plan(path)
    for wrapper in ("ddp", ps.DistributedOptimizer):
        with pytest.raises(SetupError, match=r"'0\.weight' has 1600 elements in the model and 2048 in the plan"):
            Training(str(path), wrapper, width=200)
    plan = json.loads(path.read_text())
    path.write_text(json.dumps({**plan, "tensors": plan["tensors"][1:]}))
    with pytest.raises(SetupError, match=r"lacks the tensor '0\.weight'"):
        training.control.set_compression(path)
    assert training.run(1).codec() == "fp16"
    with pytest.raises(SetupError, match="for a whole model"):
        ps.push_pull(torch.ones(3), compression="auto")


if __name__ == "__main__":
    run_checks(globals(), RANK)
