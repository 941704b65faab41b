"""First k of n, asynchronous training and local steps, against what one process would compute."""

import copy
import io
import os
import time

import pytest
import torch
from models import Doubling, Layers, assert_same_on_all_ranks, batch, loss_of, mlp

import psrt
import psrt.torch as ps

ps.init()
RANK, SIZE = ps.rank(), ps.size()
DILOCO = ps.LocalSteps(3, lr=0.7, momentum=0.9)
PACES = [ps.FirstK(2, staleness=3), ps.Async(staleness=3), ps.LocalSteps(3, lr=1.0, momentum=0.0)]


def train(model, optimizer, steps, rank=None, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        loss_of(model(batch(step, rank))).backward()
        optimizer.step()


def assert_close(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


def counter(pace, dtype=torch.float32, **options):
    """Element r of the weight rises by 1 for each gradient of rank r that is applied whole."""
    weight = torch.nn.Parameter(torch.full((SIZE,), 10.0 + RANK, dtype=dtype))
    optimizer = ps.DistributedOptimizer(torch.optim.SGD([weight], lr=1.0), pace=pace, **options)

    def step():
        weight.grad = -torch.eye(SIZE, dtype=dtype)[RANK]
        optimizer.step()

    return weight, optimizer, step


def check_first_k_of_all_is_lockstep():
    model, reference = mlp(RANK), mlp()
    optimizer = ps.DistributedOptimizer(torch.optim.AdamW(model.parameters(), 0.01), pace=ps.FirstK(SIZE))
    plain = torch.optim.AdamW(reference.parameters(), 0.01)
    optimizer.finish()  # takes rank 0's weights
    train(model, optimizer, 4)
    for step in range(4):
        plain.zero_grad()
        (sum(loss_of(reference(batch(step, rank))) for rank in range(SIZE)) / SIZE).backward()
        plain.step()
    assert optimizer.rounds == 4
    optimizer.finish()
    assert_close(model, reference)


def check_first_k_applies_each_gradient_once_over_its_own_count():
    weight, optimizer, step = counter(ps.FirstK(2, staleness=2))
    rounds = []
    optimizer.register_step_pre_hook(lambda *_: rounds.append(-weight.grad))
    for _ in range(4 if RANK == 1 else 12):
        time.sleep(0.03 * (RANK == 1))
        step()
    optimizer.finish()
    rounds = torch.stack(rounds)
    assert len(rounds) == optimizer.rounds and (rounds > 0).sum(0).tolist() == [12, 4, 12][:SIZE]
    torch.testing.assert_close(rounds, (rounds > 0) / (rounds > 0).sum(1, keepdim=True))
    torch.testing.assert_close(weight.detach(), 10 + rounds.sum(0))
    assert_same_on_all_ranks([rounds, weight])


def check_a_deadline_closes_rounds_until_the_staleness_bound():
    _, optimizer, step = counter(ps.FirstK(SIZE, 0.005, staleness=3))
    step()
    ps.barrier()
    if RANK == 0:
        time.sleep(1.0)
    woke, ends = time.time(), []
    for _ in range(1 if RANK == 0 else 8):
        step()
        ends.append(time.time())
    optimizer.finish()
    woke = ps.broadcast_object(woke)
    assert RANK == 0 or sum(end < woke for end in ends) <= 3


def check_first_k_keeps_replicas_identical_under_schedules_and_unused_layers():
    model = Layers()
    plain = torch.optim.AdamW(model.parameters(), torch.tensor(0.01))
    schedule = torch.optim.lr_scheduler.OneCycleLR(plain, 0.01, total_steps=20)
    optimizer = ps.DistributedOptimizer(plain, pace=ps.FirstK(1))
    for step in range(3 + 4 * RANK):
        optimizer.zero_grad()
        loss_of(model(batch(step), route=(0, 1 + RANK % 2))).backward()
        optimizer.step()
        schedule.step()
    optimizer.finish()
    assert_same_on_all_ranks(model.parameters())
    assert torch.equal(model.layers[3].weight, Layers().layers[3].weight)


def check_async_adds_every_change_to_the_real_weights():
    for dtype in (torch.float32, torch.bfloat16, torch.complex128):
        weight, optimizer, step = counter(ps.Async(), dtype)
        optimizer.finish()
        for _ in range(3 + 2 * RANK):
            step()
        optimizer.finish()
        assert weight.tolist() == [13, 15, 17][:SIZE] and optimizer.rounds == sum([3, 5, 7][:SIZE])


def check_async_bounds_staleness():
    _, optimizer, step = counter(ps.Async(staleness=4))
    step()
    for _ in range(2 if RANK == 0 else 25):
        before = optimizer.rounds
        time.sleep(0.15 * (RANK == 0))
        step()
        assert optimizer.rounds - before <= 4 + 3 * SIZE
    optimizer.finish()


def check_a_rank_that_waits_in_a_collective_holds_nobody_up():
    for pace in PACES[:2]:
        weight, optimizer, step = counter(pace)
        for _ in range(10 if RANK == 0 else 1):
            step()
        ps.barrier()
        assert optimizer.rounds >= 5
        for _ in range(2):
            step()
            assert ps.push_pull(torch.tensor(2.0), name="a metric").item() == 2
        optimizer.finish()
        assert_same_on_all_ranks([weight])


def check_two_paced_optimizers_take_turns():
    pairs = [counter(pace) for pace in PACES[:2]]
    for _ in range(2 + 5 * RANK):
        for _, _, step in pairs:
            step()
    for weight, optimizer, _ in pairs:
        optimizer.finish()
        assert_same_on_all_ranks([weight])


def check_local_steps_are_diloco():
    model, outer_model = mlp(), mlp()
    optimizer = ps.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.01), pace=DILOCO)
    outer = torch.optim.SGD(outer_model.parameters(), 0.7, momentum=0.9, nesterov=True)
    replicas = [mlp() for _ in range(SIZE)]
    inners = [torch.optim.Adam(replica.parameters(), 0.01) for replica in replicas]
    train(model, optimizer, 7 if RANK == 0 else 5)
    optimizer.finish()
    for first, steps in ((0, [3, 3, 3]), (3, [3, 2, 2]), (6, [1])):
        for rank, count in enumerate(steps[:SIZE]):
            replicas[rank].load_state_dict(outer_model.state_dict())
            train(replicas[rank], inners[rank], count, rank, first)
        for shared, *own in zip(*(m.parameters() for m in (outer_model, *replicas[: len(steps)])), strict=True):
            shared.grad = (shared - torch.stack(own)).detach().sum(0) * max(steps) / sum(steps[:SIZE])
        outer.step()
    assert optimizer.rounds == 3
    assert_close(model, outer_model)
    assert_same_on_all_ranks(model.parameters())


def check_local_steps_resume_between_exchanges():
    def build():
        model = mlp()
        return model, ps.DistributedOptimizer(torch.optim.Adam(model.parameters(), 0.01), pace=DILOCO)

    (model, optimizer), (resumed, resumed_optimizer), file = build(), build(), io.BytesIO()
    train(model, optimizer, 4)
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    train(model, optimizer, 5, first=4)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.load_state_dict(weights), resumed_optimizer.load_state_dict(state)
    train(resumed, resumed_optimizer, 5, first=4)
    assert resumed_optimizer.rounds == 3
    assert all(map(torch.equal, model.parameters(), resumed.parameters()))
    torch.optim.Adam(model.parameters()).load_state_dict(state)


def check_every_pace_learns_with_compression():
    for pace, codec in [*((p, c) for p in PACES for c in ("rotate:bits=2", "topk:ratio=0.1")), (PACES[0], "powersgd")]:
        model, x = mlp(width=256), batch(0, 0)
        optimizer = ps.DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.02), compression=codec, pace=pace)
        optimizer.finish()
        loss, before = loss_of(model(x)).item(), ps.stats()
        for _ in range(9 + RANK):
            optimizer.zero_grad()
            loss_of(model(x)).backward()
            optimizer.step()
        sent = (ps.stats() - before).bytes_sent
        optimizer.finish()
        assert loss_of(model(x)).item() < 0.5 * loss, (pace, codec)
        assert sent < 0.5 * max(optimizer.rounds, 1) * model[2].weight.nbytes, (pace, codec, sent)
        assert_same_on_all_ranks(model.parameters())
        rounds = optimizer.rounds
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(model, optimizer, 1)
        optimizer.finish()
        assert optimizer.rounds > rounds


def check_a_residual_is_paid_once_after_compression_ends():
    gradient = torch.rand(256, 128, generator=torch.Generator().manual_seed(0))

    def wrap(weight, pace, compression):
        return ps.DistributedOptimizer(torch.optim.SGD([weight], 1.0), compression=compression, pace=pace)

    def three_steps(weight, optimizer, pace):
        for _ in range(3):
            optimizer.zero_grad()
            (-weight * gradient).sum().backward()
            optimizer.step()
        if pace:
            optimizer.finish()

    for pace in (None, ps.FirstK(SIZE), ps.Async(), ps.LocalSteps(1, lr=1.0, momentum=0.0)):
        weight = torch.nn.Parameter(torch.zeros_like(gradient))
        three_steps(weight, optimizer := wrap(weight, pace, "topk:ratio=0.25"), pace)
        optimizer.set_compression("none")
        resumed = wrap(twin := torch.nn.Parameter(weight.detach().clone()), pace, "none")
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for each in ((weight, optimizer), (twin, resumed)):
            three_steps(*each, pace)
            torch.testing.assert_close(each[0].detach(), 6 * gradient * (SIZE if pace == ps.Async() else 1))


def check_a_loss_scaler_skips_on_one_rank_alone():
    for pace in PACES:
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        optimizer = ps.DistributedOptimizer(torch.optim.AdamW(model.parameters(), fused=True), pace=pace)
        for step in range(4):
            optimizer.zero_grad()
            overflow = torch.inf if (step, RANK) == (1, 0) else 1
            scaler.scale(loss_of(model(batch(step))) * overflow).backward()
            scaler.step(optimizer), scaler.update()
        optimizer.finish()
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        assert_same_on_all_ranks(model.parameters())


def check_the_variable_changes_only_the_optimizer():
    os.environ["BYTEPS_ENABLE_ASYNC"] = "1"
    try:
        weight, optimizer, step = counter(None)
        optimizer.finish()
        for _ in range(2):
            step()
            assert ps.push_pull(torch.tensor(3.0), name="a loss").item() == 3
            assert ps.broadcast_object(RANK + 5, name="an epoch") == 5
        optimizer.finish()
        assert weight.tolist() == [12] * SIZE
        with pytest.raises(psrt.SetupError, match="use DistributedOptimizer"):
            ps.DistributedDataParallel(mlp())
        with pytest.raises(psrt.SetupError, match="CrossBarrier averages gradients in lockstep"):
            ps.CrossBarrier(model := mlp(), torch.optim.SGD(model.parameters()))
    finally:
        del os.environ["BYTEPS_ENABLE_ASYNC"]


def check_mistakes_are_named():
    for make in (lambda: ps.FirstK(0), lambda: ps.FirstK(2, -1), lambda: ps.Async(staleness=1.5)):
        with pytest.raises(ValueError, match="but must be"):
            make()
    with pytest.raises(ValueError, match="below 1"):
        ps.LocalSteps(2, momentum=1)
    with pytest.raises(TypeError, match="pace must be"):
        counter(ps.Async)
    for codec in ("signsgd", "dgc:momentum=0.9", Doubling):
        with pytest.raises(psrt.SetupError, match=r"LocalSteps (cannot use|takes)"):
            counter(PACES[2], compression=codec)
    with pytest.raises(psrt.SetupError, match="FirstK needs a named codec"):
        counter(PACES[0], compression="auto")
    wrapped = ps.DistributedDataParallel(mlp())
    wrapped(batch(0)).sum().backward()
    with pytest.raises(psrt.SetupError, match="bare model"):
        ps.DistributedOptimizer(torch.optim.SGD(wrapped.parameters()), pace=PACES[0])
    if SIZE > 1:
        with pytest.raises(psrt.SetupError, match="Async cannot use powersgd"):
            counter(ps.Async(), compression="powersgd")
        _, optimizer, step = counter(PACES[0])
        step()
        with pytest.raises(psrt.PsrtError, match=r"call finish\(\) on every rank before loading"):
            optimizer.load_state_dict(optimizer.state_dict())
        optimizer.finish()


def check_ranks_may_exit_without_finishing():
    """Last, since the others go on after rank 0's program has ended."""
    steps = [counter(pace)[2] for pace in PACES[:2]]
    for _ in range(1 + 8 * RANK):
        for step in steps:
            step()
