"""Local steps that stream, wait for a quorum or choose themselves, against what one process would compute."""

import copy
import io
import json
import math
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from checks import logged, needs
from models import assert_same_on_all_ranks, batch, loss_of, mlp
from pace_checks import assert_close, counter, train

import psrt
import psrt.torch as ps

ps.init()
RANK, SIZE = ps.rank(), ps.size()


def averaging(steps, **settings):
    return ps.LocalSteps(steps, lr=1, momentum=0, **settings)


def diloco(steps):
    return ps.LocalSteps(steps, lr=0.7, momentum=0.9)


def paced(pace, compression=None, width=None, seed=0, kind=torch.optim.Adam):
    model = mlp(seed, **{"width": width} if width else {})
    return model, ps.DistributedOptimizer(
        kind(model.parameters(), 0.01), model.named_parameters(), compression, pace=pace
    )


def streaming_diloco(pace, fragments, steps):
    """Every rank's weights after those steps."""
    outer_model, replicas = mlp(), [mlp() for _ in range(SIZE)]
    inners = [torch.optim.Adam(replica.parameters(), 0.01) for replica in replicas]
    shared, own = dict(outer_model.named_parameters()), [dict(replica.named_parameters()) for replica in replicas]
    outers = [torch.optim.SGD([shared[n] for n in names], pace.lr, pace.momentum, nesterov=True) for names in fragments]
    under_way, count = [], 0

    def land(step):
        while under_way and under_way[0][0] <= step:
            _, index, sent = under_way.pop(0)
            for name in fragments[index]:
                shared[name].grad = shared[name].detach() - torch.stack([weights[name] for weights in sent]).mean(0)
            outers[index].step()
            for weights, then in zip(own, sent, strict=True):
                for name in fragments[index]:
                    weights[name].data += shared[name].data - then[name]

    for step in range(1, steps + 1):
        for rank in range(SIZE):
            train(replicas[rank], inners[rank], 1, rank, step - 1)
        land(step)
        while math.ceil((count + 1) * pace.steps / len(fragments)) <= step:
            sent = [{name: value.detach().clone() for name, value in weights.items()} for weights in own]
            under_way.append((step + pace.delay, count % len(fragments), sent))
            count += 1
            land(step)
    return replicas


def check_fragments_take_turns_and_land_after_their_delay():
    for steps, fragments, delay in ((6, 3, 2), (5, 2, 5), (2, 4, 1), (4, 2, 0), (3, 1, 3), (3, 100, 1)):
        pace = ps.LocalSteps(steps, lr=0.8, momentum=0.3, fragments=fragments, delay=delay)
        model, optimizer = paced(pace)
        time.sleep(0.02 * RANK)
        train(model, optimizer, 13)
        names = {parameter: name for name, parameter in model.named_parameters()}
        cut = [[names[parameter] for parameter in fragment] for fragment in optimizer._synchronizer.pacer.fragments]
        assert len(cut) == min(fragments, len(names)) and sorted(name for part in cut for name in part) == sorted(
            names.values()
        )
        assert_close(model, streaming_diloco(pace, cut, 13)[RANK])
        assert optimizer.job_steps == 13
        optimizer.finish()
        assert_same_on_all_ranks(model.parameters())


def check_a_step_does_not_wait_for_a_fragment_within_its_delay():
    _, optimizer, step = counter(averaging(4, delay=3))
    step()
    for _ in range(5 if RANK == 0 else 0):  # its change leaves at step 4, and nobody else's has
        step()
    assert dist.get_world_size() == SIZE and ps.broadcast_object(optimizer.job_steps) == 6
    assert optimizer.rounds == 0
    optimizer.finish()


def check_a_checkpoint_with_fragments_in_flight_resumes_exactly():
    pace = ps.LocalSteps(6, lr=0.8, momentum=0.3, fragments=3, delay=3)
    for codec, saved_at in (
        ("none", 7),
        ("rotate:bits=1", 4),
        ("topk:ratio=0.1", 9),
        ("sparseloco", 8),
        ("powersgd", 5),
    ):
        undisturbed, (model, optimizer), file = paced(pace, codec, 256), paced(pace, codec, 256), io.BytesIO()
        train(*undisturbed, 16)
        train(model, optimizer, saved_at)
        torch.save([model.state_dict(), optimizer.state_dict()], file)
        train(model, optimizer, 16 - saved_at, first=saved_at)
        if codec == "none":  # another optimizer has other names, and so other random draws
            torch.testing.assert_close(model.state_dict(), undisturbed[0].state_dict(), rtol=0, atol=0)
        first, rounds = copy.deepcopy(model.state_dict()), optimizer.rounds
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        assert state["psrt"]["states"]["optimizer"]["whole"]["pace"]["position"][2] > 0
        resumed = [(model, optimizer), *[paced(pace, codec, 256, seed=1)] * (codec == "none")]
        for model, optimizer in resumed:
            model.load_state_dict(weights), optimizer.load_state_dict(copy.deepcopy(state))
            train(model, optimizer, 16 - saved_at, first=saved_at)
            torch.testing.assert_close(model.state_dict(), first, rtol=0, atol=0)
            assert (optimizer.rounds, optimizer.job_steps) == (rounds, 16)
        for _, optimizer in (undisturbed, *resumed):
            optimizer.finish()


def counters(pace, count=4):
    """Element r of each weight rises by 1 with each step of rank r."""
    weights = [torch.nn.Parameter(torch.zeros(SIZE, dtype=torch.float64)) for _ in range(count)]
    optimizer = ps.DistributedOptimizer(torch.optim.SGD(weights, lr=1.0), pace=pace)

    def step():
        for weight in weights:
            weight.grad = -torch.eye(SIZE, dtype=torch.float64)[RANK]
        optimizer.step()

    return weights, optimizer, step


def check_a_checkpoint_loads_under_another_schedule_and_loses_no_work():
    for other in (averaging(3), averaging(5, fragments=2, delay=1), averaging(4, fragments=4, delay=3)):
        weights, optimizer, step = counters(averaging(4, fragments=4, delay=3))
        for _ in range(6):
            step()
        resumed_weights, resumed, resumed_step = counters(other)
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for weight, saved in zip(resumed_weights, weights, strict=True):
            weight.data.copy_(saved)
        for _ in range(7):
            resumed_step()
        optimizer.finish(), resumed.finish()
        torch.testing.assert_close(torch.stack(resumed_weights), torch.full((4, SIZE), 13 / SIZE, dtype=torch.float64))


def check_a_quorum_weighs_a_late_change_by_its_work_in_the_next_round():
    if SIZE < 3:
        return
    (weight,), optimizer, step = counters(averaging(4, quorum=2), 1)
    step()
    ps.barrier()
    for _ in range(3 * (RANK < 2)):
        step()  # the round closes without rank 2
    ps.barrier()
    if RANK == 2:
        step()
        assert optimizer.job_steps == 4 and weight.tolist() == [2, 2, 2]  # the others' mean, and its own two steps
    ps.barrier()
    for _ in range(4 * (RANK < 2)):
        step()
    optimizer.finish()
    assert weight.tolist() == pytest.approx([2 + 4 * 4 / 10, 2 + 4 * 4 / 10, 4 * 2 / 10])


def check_a_round_waits_out_its_grace_and_no_longer():
    if SIZE < 3:
        return
    for grace, pause, expected in ((20.0, 0.3, [2 / 3] * 3), (0.1, 1.5, [1, 1, 0])):
        (weight,), optimizer, step = counters(averaging(2, quorum=2, grace=grace), 1)
        step()
        ps.barrier()
        time.sleep(pause * (RANK == 2))
        step()
        assert RANK == 2 or weight.tolist() == pytest.approx(expected)
        optimizer.finish()
        assert_same_on_all_ranks([weight])


def check_a_straggler_follows_the_jobs_clock_and_all_its_work_counts():
    weights, optimizer, step = counters(averaging(8, fragments=4, delay=2, quorum=max(1, SIZE - 1)))
    own_steps = 0
    while optimizer.job_steps < 80:
        time.sleep(0.06 if RANK == 2 else 0.01)
        step()
        own_steps += 1
    optimizer.finish()
    assert own_steps < 60 if RANK == 2 else own_steps > 30
    assert_same_on_all_ranks(weights)
    assert all(weight[RANK] > 0.02 * own_steps for weight in weights)


def check_a_rank_that_waits_in_a_barrier_keeps_up_with_any_number_of_rounds():
    for pace in (averaging(1, quorum=1), averaging(2, fragments=2, delay=1)):
        weights, optimizer, step = counters(pace)
        for _ in range(40 if RANK == 0 else 1):
            step()
        ps.barrier()
        assert len(optimizer._synchronizer.pacer.driver.log) <= 2
        optimizer.finish()
        assert_same_on_all_ranks(weights)
        assert weights[0][0] > 35


def check_a_skipped_step_and_an_all_reduce_of_the_loss_do_not_deadlock():
    gloo = dist.new_group(backend="gloo")
    for pace in (diloco(2), averaging(4, fragments=2, delay=1), "auto"):
        for skipper, group in (("scaler", None), ("scaler", gloo), ("script", None), ("skip_step", gloo)):
            (model, optimizer), scaler = paced(pace), torch.amp.GradScaler("cpu", enabled=skipper == "scaler")
            for step in range(10):
                optimizer.zero_grad()
                skips = RANK == 0 and step in (int(skipper == "script"), 1, 2) and (SIZE > 1 or skipper != "script")
                loss = loss_of(model(batch(step)))
                scaler.scale(loss * (torch.inf if skips else 1)).backward()
                if skipper == "scaler" or not skips:
                    scaler.step(optimizer)
                    scaler.update()
                elif skipper == "skip_step":
                    optimizer.skip_step()
                dist.all_reduce(loss.detach(), group=group)
            assert optimizer.job_steps == 10, (pace, skipper, optimizer.job_steps)
            optimizer.finish()
            assert all(parameter.isfinite().all() for parameter in model.parameters())
            assert_same_on_all_ranks(model.parameters())


def check_equal_weights_are_not_broadcast_and_unequal_ones_are():
    for pace in (averaging(4), ps.FirstK(1), "auto"):
        model, optimizer = paced(pace, width=256)
        model[0].bias.data += RANK
        before = ps.stats()
        optimizer.finish()
        assert (ps.stats() - before).bytes_received < 0.1 * model[2].weight.nbytes
        torch.testing.assert_close(model.state_dict(), mlp(width=256).state_dict(), rtol=0, atol=0)


def check_ddp_broadcasts_its_start_only_if_the_ranks_differ():
    for offset in (0, RANK):
        network = mlp(width=256)
        network[0].bias.data[:4] = torch.tensor([0.0, 1, 1, 0] if offset else [1.0, 0, 0, 1])  # of one digest
        before = ps.stats()
        ps.DistributedDataParallel(network)
        assert offset or RANK == 0 or (ps.stats() - before).bytes_received < 0.1 * network[2].weight.nbytes
        assert network[0].bias[:4].tolist() == [1, 0, 0, 1]


def check_a_parameter_that_is_unfrozen_between_runs_starts_from_rank_0s():
    for pace in (averaging(4), "auto"):
        (first, second), optimizer, step = counters(pace, 2)
        second.requires_grad_(False)
        for _ in range(6):
            step()
        optimizer.finish()
        second.requires_grad_(True).data.fill_(RANK), first.data.fill_(10)
        optimizer.param_groups[0]["lr"] = 0.0
        step()
        optimizer.finish()
        assert (first.tolist(), second.tolist()) == ([10] * SIZE, [0] * SIZE)


def check_two_optimizers_finish_after_uneven_steps():
    both = [counters(averaging(2, fragments=2, delay=1)) for _ in "ab"]
    for _ in range(9 if RANK == 0 else 4):
        for _, _, step in both:
            step()
    for weights, optimizer, _ in both:
        optimizer.finish()
        assert_same_on_all_ranks(weights)
        assert weights[1].sum().item() == pytest.approx(9)


def check_muon_and_adamw_stream_side_by_side():
    needs(torch.optim, "Muon")
    model, x = mlp(width=256), batch(0, 0)
    matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    optimizers = [
        ps.DistributedOptimizer(plain, model.named_parameters(), "rotate", pace=averaging(4, fragments=2, delay=2))
        for plain in (torch.optim.Muon(matrices, 0.01), torch.optim.AdamW(vectors, 0.01))
    ]
    loss = loss_of(model(x)).item()
    for _ in range(12):
        model.zero_grad()
        loss_of(model(x)).backward()
        for optimizer in optimizers:
            optimizer.step()
    for optimizer in optimizers:
        optimizer.finish()
    assert loss_of(model(x)).item() < 0.5 * loss
    assert_same_on_all_ranks(model.parameters())


def check_sparseloco_clips_to_the_median_and_averages_a_place_over_its_senders():
    if SIZE < 3:
        return
    weight = torch.nn.Parameter(torch.zeros(64, 4096))
    optimizer = ps.DistributedOptimizer(torch.optim.SGD([weight], 1.0), compression="sparseloco", pace=averaging(1))
    weight.grad = torch.zeros_like(weight)
    # Ranks 0 and 1 are one machine, and so one sender. Rank 2 shares half of its places with them.
    weight.grad[:, 32 * (RANK == 2) :][:, :64] = -(1.0, 3.0, 300.0)[RANK]
    optimizer.step()
    optimizer.finish()
    expected = torch.tensor([2.0, (2 * 2 + 3) / 3, 3.0, 0.0]).repeat_interleave(32).expand(64, 128)
    torch.testing.assert_close(weight.detach()[:, :128], expected, rtol=0, atol=3 / 127)
    start = weight.detach().clone()
    weight.grad = (torch.arange(4096) >= 4032).expand(64, -1) * -8.0
    if RANK != 1:  # so half of a machine has no work
        optimizer.step()
    optimizer.finish()
    torch.testing.assert_close((weight - start)[:, 4032:], torch.full((64, 64), 8.0), rtol=0.02, atol=0)
    with pytest.raises(psrt.SetupError, match="rule for the mean of local steps"):
        counter(ps.FirstK(2), compression="sparseloco")


def check_async_gets_the_changes_back_in_place_of_the_weights():
    model, optimizer = paced(ps.Async(staleness=4), "rotate", 512, kind=torch.optim.SGD)
    train(model, optimizer, 1)
    before = ps.stats()
    train(model, optimizer, 10)
    optimizer.finish()
    assert (ps.stats() - before).bytes_received < 0.4 * 10 * model[2].weight.nbytes
    assert_same_on_all_ranks(model.parameters())


def plan_file(name, model, **pace):
    tensors = [{"name": name, "elements": p.numel(), "codec": "none"} for name, p in model.named_parameters()]
    path = Path(sys.argv[1], f"{name} {RANK}.plan.json")
    path.write_text(json.dumps({"format": "psrt-plan", "version": 1, "tensors": tensors, "pace": pace}))
    return path


def check_a_plan_of_lockstep_has_ddps_numbers_for_uneven_ranks_with_schedules():
    reference, path = mlp(), plan_file("lockstep", mlp(), steps=1, lockstep=True)
    (model, optimizer), plain = paced(path, seed=RANK), torch.optim.Adam(reference.parameters(), 0.01)
    optimizer.finish()
    for step in range(6):
        ranks = range(SIZE if step < 4 else 1)
        settings = {"lr": 0.01 / (1 + step), "betas": (0.9 - step / 10, 0.99)}
        plain.param_groups[0] |= settings
        plain.zero_grad()
        (sum(loss_of(reference(batch(step, rank))) for rank in ranks) / len(ranks)).backward()
        plain.step()
        if RANK in ranks:
            optimizer.param_groups[0] |= settings
            train(model, optimizer, 1, first=step)
    optimizer.finish()
    assert_close(model, reference)
    assert_same_on_all_ranks(model.parameters())
    path.unlink()


def check_auto_says_what_it_chose_and_its_plan_repeats():
    path = Path(sys.argv[1], f"auto {RANK}.plan.json")
    with logged() as lines:
        model, optimizer = paced(" Auto ", "auto", 256)
        if SIZE > 1:  # one machine needs no measuring
            with pytest.raises(psrt.SetupError, match="has not chosen a pace yet"):
                optimizer.save_plan(path)
        train(model, optimizer, 12)
    assert RANK or any("auto chose" in line for line in lines)
    optimizer.save_plan(path)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer, 6)
    optimizer.finish()
    assert_same_on_all_ranks(model.parameters())
    (model, replay), results = paced(str(path), "auto", 256), []
    start = copy.deepcopy([model.state_dict(), replay.state_dict()])
    for _ in range(2):
        model.load_state_dict(start[0]), replay.load_state_dict(copy.deepcopy(start[1]))
        train(model, replay, 12)
        replay.finish()
        results.append(copy.deepcopy(model.state_dict()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    path.unlink()


def check_auto_takes_lockstep_where_a_step_hides_the_exchange():
    model, optimizer = paced("auto", "auto")
    for step in range(7):
        time.sleep(0.25)
        train(model, optimizer, 1, first=step)
    assert optimizer._synchronizer.in_lockstep
    assert_same_on_all_ranks([*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())])
    optimizer.finish()


def check_mistakes_in_streaming_are_named():
    for settings, words in (
        ({"delay": 5}, "at most its 4 steps"),
        ({"delay": -1}, "from 0"),
        ({"fragments": 0}, "from 1"),
        ({"quorum": 1.5}, "whole number"),
        ({"grace": 1}, "needs quorum="),
    ):
        with pytest.raises(ValueError, match=words):
            ps.LocalSteps(4, **settings)
    with pytest.raises(TypeError, match='"auto" or the path of a plan'):
        paced("automatic")
    with pytest.raises(psrt.SetupError, match="delay is 3, but must be at most steps"):
        paced(path := plan_file("odd", mlp(), steps=2, delay=3))
    path.unlink()
    for pace, warns in ((diloco(10), True), (diloco(500), False), (ps.LocalSteps(10), False)):
        with logged() as lines:
            paced(pace)
        assert RANK or any("likely to slow training" in line for line in lines) == warns
    _, optimizer, step = counter(averaging(2, quorum=1))
    step()
    with pytest.raises(psrt.PsrtError, match=r"call finish\(\) on every rank before using the codecs"):
        optimizer.set_compression("rotate")
    optimizer.finish()
