"""Adam's second moment under a noisy codec, against stock Adam on the exact means. Also pruned weights."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from checks import run_checks
from models import assert_same_on_all_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import psrt.torch as ps

ps.init()
RANK, SHAPE, STEPS = ps.rank(), (64, 256), 40
CODEC = "rotate:bits=1,block=128,downlink=rotate,downlink.bits=1"  # smaller on the way down, so the server encodes
GLOO, (ALONE, _) = dist.new_group(backend="gloo"), dist.new_subgroups(1, backend="gloo")


class Linear(torch.nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(SHAPE))

    def forward(self, gradient):
        return (self.weight * gradient).sum()


def gradient(step, rank, common=0.0):
    own, shared = (torch.randn(SHAPE, generator=torch.manual_seed(seed)) for seed in (1 + 100 * step + rank, 0))
    return own + common * shared


class Training:
    def __init__(self, wrapper="ddp", kind=torch.optim.AdamW, codec=CODEC, **settings):
        self.model = self.network = Linear()
        if wrapper == "hsdp":
            ranks, names = [[rank] for rank in range(ps.size())], ("replicate", "shard")
            fully_shard(self.network, mesh=DeviceMesh.from_group([GLOO, ALONE], "cpu", ranks, mesh_dim_names=names))
            ps.register_hook(self.network, codec)
        if wrapper == "zero":
            self.optimizer = ZeroRedundancyOptimizer(self.network.parameters(), kind, GLOO, **settings)
        else:
            self.optimizer = kind(self.network.parameters(), **settings)
        if wrapper in ("ddp", "zero"):
            self.model = ps.DistributedDataParallel(self.network, compression=codec)
        elif wrapper == "optimizer":
            ps.DistributedOptimizer(self.optimizer, self.network.named_parameters(), codec)
        elif wrapper == "cross":
            ps.CrossBarrier(self.network, self.optimizer, compression=codec)

    def run(self, steps=range(STEPS), common=0.0, passes=1, step=None):
        for number in steps:
            self.optimizer.zero_grad()
            for each in range(passes):
                self.model(gradient(number * passes + each, RANK, common)).backward()
            (step or self.optimizer.step)()
        return self

    @property
    def moment(self):
        state = getattr(self.optimizer, "optim", self.optimizer).state_dict()["state"]
        return getattr(state[0]["exp_avg_sq"], "_local_tensor", state[0]["exp_avg_sq"]) if state else None


def over_exact(moment, common=0.0, passes=1, **settings):
    stock = torch.optim.AdamW((network := Linear()).parameters(), **settings)
    for step in range(STEPS):
        parts = [gradient(step * passes + each, rank, common) for each in range(passes) for rank in range(ps.size())]
        network.weight.grad = sum(parts) / ps.size()
        stock.step()
    return float(moment.mean() / stock.state[network.weight]["exp_avg_sq"].mean())


def assert_corrected(moment, **how):
    """Uncorrected, the ratio is 2 to 2.5. The floor keeps a little of the noise."""
    assert 0.97 < over_exact(moment, **how) < 1.3, over_exact(moment, **how)


def check_every_wrapper_gives_adam_the_exact_second_moment():
    for wrapper in ("ddp", "optimizer", "cross", "hsdp", "zero"):
        training = Training(wrapper).run()
        if training.moment is not None:
            assert_corrected(training.moment)
        if wrapper not in ("hsdp", "zero"):
            assert_same_on_all_ranks([training.moment, training.network.weight])


def check_every_variant_of_adam_is_corrected():
    for kind in (torch.optim.Adam, torch.optim.AdamW):
        for settings in ({"fused": True}, {"foreach": True}, {"amsgrad": True}, {"betas": (0.5, 0.9)}):
            assert_corrected(Training(kind=kind, **settings).run().moment, **settings)


def check_ranks_and_passes_that_agree_have_less_noise_taken_out():
    for common, passes in ((3.0, 1), (0.0, 3), (3.0, 3)):
        assert_corrected(Training().run(common=common, passes=passes).moment, common=common, passes=passes)


def check_two_machines_have_only_the_noise_of_the_way_up_taken_out():
    assert over_exact(Training(codec="rotate:bits=1").run().moment) == pytest.approx(1, abs=0.05)


def check_a_closure_and_clipping_change_nothing_but_the_scale():
    plain, closed, clipped = Training().run(), Training(), Training()
    for step in range(STEPS):
        closed.optimizer.step(lambda s=step: (closed.optimizer.zero_grad(), closed.model(gradient(s, RANK)).backward()))
    clipped.run(step=lambda: (clipped.network.weight.grad.mul_(0.25), clipped.optimizer.step()))
    assert torch.equal(closed.moment, plain.moment) and torch.equal(clipped.moment * 16, plain.moment)


def check_a_loss_scale_and_a_skipped_step_leave_no_trace():
    for is_fused in (False, True):
        training, scaler = Training(fused=is_fused), torch.amp.GradScaler("cpu")
        for step in (0, 1, None, *range(2, STEPS)):
            training.optimizer.zero_grad()
            values = gradient(step or 0, RANK)
            values[0, 0] *= float("inf") if step is None and RANK == 1 else 1
            scaler.scale(training.model(values)).backward()
            scaler.step(training.optimizer), scaler.update()
        torch.testing.assert_close(training.moment, Training(fused=is_fused).run().moment, rtol=1e-4, atol=0)


def check_a_checkpoint_resumes_exactly_and_loads_without_psrt():
    whole, first, second = Training().run(common=1.0), Training().run(range(5), common=1.0), Training()
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()))
    second.model.load_state_dict(weights), second.optimizer.load_state_dict(copy.deepcopy(state))
    assert torch.equal(second.run(range(5, STEPS), common=1.0).network.weight, whole.network.weight)
    stock = torch.optim.AdamW((network := Linear()).parameters())
    stock.load_state_dict(state), network(gradient(0, 0)).backward(), stock.step()
    assert network.weight.isfinite().all() and state["state"][0].keys() == {"step", "exp_avg", "exp_avg_sq"}


def check_exact_and_local_gradients_lose_nothing():
    assert over_exact(Training(codec=f"{CODEC},dense_warmup=100").run().moment) == pytest.approx(1)
    training = Training().run()
    before, training.network.weight.grad = training.moment.clone(), gradient(0, 0)
    training.optimizer.step()
    torch.testing.assert_close(training.moment, 0.999 * before + 0.001 * gradient(0, 0) ** 2)


def check_one_rank_turns_it_off_for_all():
    training = Training()
    training.model._synchronizer.lockstep.noise._is_on = RANK != 1
    assert over_exact(training.run().moment) > 2.3
    assert_same_on_all_ranks([training.moment])


def check_pruned_weights_stay_zero():
    keep = gradient(0, 0) > 0
    for wrapper, codec, passes in (
        ("ddp", CODEC, 1),
        ("ddp", "onebit", 2),
        ("optimizer", CODEC, 1),
        ("cross", CODEC, 1),
    ):
        training = Training(wrapper, codec=codec).run(range(2))
        training.optimizer.state_dict(), training.optimizer.state.clear()
        weight = training.network.weight
        weight.data.mul_(keep), weight.register_hook(lambda g: g * keep)
        training.run(range(3), passes=passes).optimizer.state_dict()
        assert not weight[~keep].any() and weight[keep].all()


def check_pruned_weights_stay_zero_in_a_static_graph_and_with_a_builtin_hook():
    keep, network = gradient(0, 0) > 0, Linear()
    network.weight.data.mul_(keep), network.weight.register_hook(keep.mul)
    model = ps.DistributedDataParallel(network, compression=CODEC, static_graph=True)
    for step in range(3):
        model.zero_grad(), model(gradient(step, RANK)).backward()
        assert not network.weight.grad[~keep].any() and network.weight.grad.any()


def check_a_rank_may_reach_only_the_later_of_two_optimizers():
    first, second = Training("optimizer"), Training("optimizer")
    for step in range(2):
        values = gradient(step, RANK)
        (second.model(values) + (0 if RANK == 1 else first.model(values))).backward()
        for training in (second, first) if step else (first, second):
            training.optimizer.step(), training.optimizer.zero_grad()
    assert_same_on_all_ranks([first.moment, second.moment])


def check_a_weight_moves_if_any_rank_has_a_gradient_for_it():
    keep = [gradient(0, rank) > 0 for rank in range(ps.size())]
    for hooked in (range(ps.size()), [0]):
        weight = (training := Training(codec="rotate:bits=4")).network.weight
        weight.data.zero_(), RANK in hooked and weight.register_hook(lambda g: g * keep[RANK])
        training.run(range(1))
        assert torch.equal(weight != 0, torch.stack([k | (r not in hooked) for r, k in enumerate(keep)]).any(0))


run_checks(globals(), RANK)
