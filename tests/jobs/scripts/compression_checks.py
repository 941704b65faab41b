"""Changing, saving and correcting compression. Each check runs on every rank."""

import copy
import io
import itertools
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import run_checks
from codec_cases import SHAPES, WRAPPERS, Known, Probe, gradient

import psrt.torch as ps
from psrt import SetupError

RESUMED = ["topk", "powersgd", "dgc:momentum=0.9,warmup=4", "rotate", "adaq:warmup=3", "signum", "thc:momentum=0.5"]


def exact(name, step):
    return torch.from_numpy(np.mean([gradient(name, rank, step) for rank in range(ps.size())], 0))


def same(one, other):
    return all(torch.equal(one[name], other[name]) for name in SHAPES)


def shared_state(probe):
    """Rank 0 saves alone, and all get it through a file's bytes."""
    file = io.BytesIO()
    if ps.rank() == 0:
        torch.save(probe.control.compression_state_dict(), file)
    return torch.load(io.BytesIO(ps.broadcast_object(file.getvalue())), weights_only=True)


def check_changing_the_codec_loses_no_residual():
    for wrapper in WRAPPERS:
        probe, total, steps = Probe(wrapper, "topk"), 0, itertools.count()
        for spec in ["powersgd", "onebit", "topk:block=65536", "randomk", "powersgd:rank=2", "adaq", "topk", "none"]:
            for step in itertools.islice(steps, 2):
                total += probe.backward(step)["matrix"] - exact("matrix", step)
            probe.control.set_compression(spec)
            probe.backward(0, poisoned=True)
        assert total.norm() > 1
        total += probe.backward(99)["matrix"] - exact("matrix", 99)
        assert total.abs().max() < 1e-6
        torch.testing.assert_close(probe.backward(100)["matrix"], exact("matrix", 100))


def check_residuals_follow_the_loss_scale():
    for wrapper, spec in itertools.product(WRAPPERS, ["topk", "powersgd", "threshold"]):
        probe, wanted = Probe(wrapper, spec), 0
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
        probe.control.attach(probe.optimizer, scaler)
        for step in range(7):
            if step == 6:
                probe.control.set_compression("none")
            probe.optimizer.zero_grad()
            scaler.scale(probe.loss(step, poisoned=step == 3)).backward()
            scaler.step(probe.optimizer)
            scaler.update()
            wanted -= 0 if step == 3 else exact("matrix", step)
        assert scaler.get_scale() != 4
        torch.testing.assert_close(probe.network.matrix.detach(), wanted, atol=1e-6, rtol=0)


def check_an_overflow_in_one_model_voids_the_step_of_another_under_the_same_optimizer():
    def last_gradient(overflows):
        probes = [Probe("ddp", spec) for spec in ("topk", "none")]
        optimizer = torch.optim.SGD([p for probe in probes for p in probe.network.parameters()], lr=1.0)
        for probe in probes:
            probe.control.attach(optimizer)
        for step in (0, 1, 2) if overflows else (0, 2):
            optimizer.zero_grad()
            (probes[0].loss(step) + probes[1].loss(step, poisoned=step == 1)).backward()
        return probes[0].network.matrix.grad

    assert torch.equal(last_gradient(True), last_gradient(False))


def check_rules_pick_by_name_and_size():
    for rules in ({"tab*": "bf16", "size>=100k": "topk"}, "bias table -> bf16; size < 1e5 -> onebit\n topk;"):
        result = Probe("optimizer", rules).backward(0)
        assert (
            torch.equal(result["table"], result["table"].bfloat16().float())
            and result["table"].count_nonzero() > 15_000
        )
        assert result["matrix"].count_nonzero() < 1600
        torch.testing.assert_close(result["bias"], exact("bias", 0))


def check_momentum_is_applied_once():
    with pytest.raises(SetupError, match="both apply momentum"):
        Probe("optimizer", "topk:momentum=0.9", momentum=0.9)
    params = {"compressor": "topk", "k": 1e9, "momentum": "nesterov"}
    moved, plain = Probe("optimizer", params, momentum=0.6), Probe("optimizer", "none", momentum=0.6, nesterov=True)
    for step, probe in itertools.product(range(3), (moved, plain)):
        probe.backward(step)
        probe.optimizer.step()
    assert moved.optimizer.param_groups[0]["momentum"] == 0
    torch.testing.assert_close(moved.network.state_dict(), plain.network.state_dict())
    moved.control.set_compression("none")
    assert moved.optimizer.param_groups[0]["momentum"] == 0.6


def check_a_state_resumes_bit_for_bit_under_either_wrapper():
    saved = {}
    for spec in RESUMED:
        first, second = Probe("ddp", spec), Probe("optimizer", spec)
        [first.backward(step) for step in range(2)], first.backward(2, poisoned=True)
        second.backward(7)  # state that loading must replace
        state = shared_state(first)
        second.control.load_compression_state_dict(state)
        saved[spec] = state, [first.backward(step) for step in range(2, 5)]
        assert all(same(second.backward(step), result) for step, result in enumerate(saved[spec][1], 2)), spec
    if ps.rank() == 0:
        torch.save(saved, Path(sys.argv[1], "saved.pt"))


def check_one_rank_saves_while_the_others_are_in_their_next_step():
    for spec in ("topk", "powersgd"):
        probe = Probe("ddp", spec)
        probe.backward(0)
        early = probe.control.compression_state_dict()
        ps.barrier()
        if ps.rank() == 1:
            time.sleep(0.3)
            assert probe.control.compression_state_dict()["checksum"] == early["checksum"]
        result = probe.backward(1)["matrix"]
        assert len(set(ps.allgather_object(early["checksum"]))) == 1
        if ps.rank() == 2:
            owed = probe.control.compression_state_dict()["tensors"]["matrix"]["residual"][-1]
            assert probe.control.residual_ratios()["matrix"] == pytest.approx(
                float(owed.norm() / result.norm()), rel=1e-4
            )


def check_a_bad_state_is_refused_and_changes_nothing():
    probe, twin = Probe("ddp", "topk"), Probe("ddp", "topk")
    probe.backward(0), twin.backward(0)
    state, other = shared_state(probe), Known()
    probe.backward(1), twin.backward(1)
    flipped, missing = copy.deepcopy(state), copy.deepcopy(state)
    flipped["tensors"]["table"]["server_residual"][5] += 1
    del missing["tensors"]["table"]["residual"]
    other.table = torch.nn.Parameter(torch.zeros(100, 210))
    for bad, cause in [
        (flipped, "damaged"),
        (missing, "damaged"),
        ({**state, "version": 3}, "version 3"),
        (probe.network.state_dict(), "not what"),
        (Probe("ddp", "onebit").control.compression_state_dict(), r"set_compression\('onebit'\)"),
        (ps.DistributedDataParallel(other, compression="topk").compression_state_dict(), "'table' has shape"),
        (ps.DistributedDataParallel(torch.nn.Linear(2, 2)).compression_state_dict(), "lacks 'matrix'"),
    ]:
        with pytest.raises(SetupError, match=cause):
            probe.control.load_compression_state_dict(bad)
    with pytest.raises(SetupError, match="unknown codec"):
        probe.control.set_compression("nonsense")
    assert same(probe.backward(2), twin.backward(2))


def check_the_last_rank_standing_can_still_save():
    probe = Probe("ddp", "onebit")
    probe.backward(0)
    if ps.rank() == 2:
        time.sleep(1.5)
        assert probe.control.compression_state_dict()["tensors"]["matrix"]["residual"].count_nonzero(1).min() > 150_000


ps.init()
run_checks(globals(), ps.rank())
