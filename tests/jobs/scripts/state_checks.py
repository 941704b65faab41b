"""What psrt keeps for a model or an optimizer is saved, restored and freed with it."""

import copy
import gc
import io
import itertools
import pickle
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checks import eventually, logged, run_checks
from models import batch, loss_of, mlp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

import psrt.torch as ps
from psrt.errors import SetupError
from psrt.torch._runtime import sessions

ps.init()
RANK, SIZE, ENGINE = ps.rank(), ps.size(), sessions.current().engine
WAYS = ("ddp", "hook", "optimizer", "cross barrier", "local steps", "first k")
HAS_STATE = ENGINE.config.uses_servers


class Trainer:
    def __init__(self, way, compression="topk", seed=0, before_wrapping=None):
        self.way, self.network = way, mlp(seed, width=160)
        self.model, self.optimizer = self.network, torch.optim.Adam(self.network.parameters(), 0.01)
        if way == "local steps":  # where the inner state is each rank's own, and one rank's is saved
            self.optimizer = torch.optim.Adam(self.network.parameters(), 0.01, betas=(0.0, 0.0))
        if before_wrapping:
            self.load_state_dict(before_wrapping)
        if way == "ddp":
            self.model = ps.DistributedDataParallel(self.network, compression=compression)
        elif way == "hook":
            ps.register_hook(model := torch.nn.parallel.DistributedDataParallel(self.network), compression)
            self.model = model
        elif way == "cross barrier":
            ps.CrossBarrier(self.network, self.optimizer, compression=compression)
        else:
            pace = {"local steps": ps.LocalSteps(2), "first k": ps.FirstK(SIZE)}.get(way)
            ps.DistributedOptimizer(self.optimizer, self.network.named_parameters(), compression, pace=pace)

    def train(self, first=0):
        for step in range(first, first + 2):
            loss_of(self.model(batch(step))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        if hasattr(self.optimizer, "finish"):
            self.optimizer.finish()
        return [parameter.detach().clone() for parameter in self.network.parameters()]

    def state_dict(self):
        return {"model": self.network.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.network.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes(way, save, load):
    """`save` and `load` each get a trainer, and `load` also what `save` returned."""
    (first := Trainer(way)).train()
    saved = save(first)
    ps.barrier()
    load(second := Trainer(way, seed=1), saved)
    torch.testing.assert_close(second.train(2), first.train(2), rtol=0, atol=0, msg=lambda text: f"{way}: {text}")


def folder(name):
    return Path(sys.argv[1], name)


def check_state_dicts_carry_the_codecs_state():
    for way in WAYS:
        assert_resumes(way, lambda trainer: through_a_file(trainer.state_dict()), Trainer.load_state_dict)


def check_state_dicts_may_be_loaded_before_wrapping():
    for way in WAYS:
        (first := Trainer(way)).train()
        saved = through_a_file(first.state_dict())
        ps.barrier()
        torch.testing.assert_close(Trainer(way, "topk", 1, saved).train(2), first.train(2), rtol=0, atol=0)


def check_a_pickled_module_does_not_need_psrt():
    (trainer := Trainer("ddp")).train()
    assert b"psrt" not in pickle.dumps(trainer.network)


def check_state_dicts_may_be_copied_or_passed_on_as_they_are():
    for way in ("ddp", "optimizer"):
        assert_resumes(way, lambda trainer: copy.deepcopy(trainer.state_dict()), Trainer.load_state_dict)
    assert_resumes(
        "ddp",
        lambda trainer: (trainer.model.state_dict(), copy.deepcopy(trainer.optimizer.state_dict())),
        lambda trainer, saved: (trainer.model.load_state_dict(saved[0]), trainer.optimizer.load_state_dict(saved[1])),
    )


def check_no_rank_pushes_before_the_servers_have_their_state():
    def load(trainer, saved):
        trainer.load_state_dict(saved)
        time.sleep(0.2 * (RANK == 0))
        trainer.optimizer.load_compression_state_dict(
            saved["optimizer"]["psrt"]["states"]["optimizer"]["whole"]["codecs"]
        )

    assert_resumes("optimizer", lambda trainer: through_a_file(trainer.state_dict()), load)


def check_a_saved_state_dict_fits_the_bare_model_and_a_plain_optimizer():
    for way in ("ddp", "optimizer", "local steps"):
        weights = (trainer := Trainer(way)).train()
        saved, bare = through_a_file(trainer.state_dict()), mlp(1, width=160)
        bare.load_state_dict(saved["model"])
        torch.optim.Adam(bare.parameters()).load_state_dict(saved["optimizer"])
        torch.testing.assert_close(list(bare.parameters()), weights, rtol=0, atol=0)
        torch.testing.assert_close(through_a_file(list(trainer.network.parameters())), weights, rtol=0, atol=0)


def check_rank_0_alone_saves_and_loads_and_then_broadcasts():
    def load(trainer, saved):
        if RANK == 0:
            trainer.load_state_dict(saved)
        ps.broadcast_parameters(trainer.network.state_dict(), 0)
        ps.broadcast_optimizer_state(trainer.optimizer, 0)

    for way in ("optimizer", "cross barrier", "local steps"):
        assert_resumes(way, lambda trainer: RANK == 0 and through_a_file(trainer.state_dict()), load)


def check_a_state_that_one_rank_alone_loads_changes_nothing():
    """It is worth a warning only if it is not the state that the job has anyway."""
    for way, is_old in itertools.product(("ddp", "optimizer"), (True, False)):
        (plain := Trainer(way)).train(), (trainer := Trainer(way)).train()
        old = RANK == 0 and through_a_file(trainer.state_dict())
        plain.train(2), trainer.train(2)
        with logged() as lines:
            if RANK == 0:
                state = through_a_file(trainer.state_dict())
                if is_old:
                    state["model"]._metadata = old["model"]._metadata
                    state["optimizer"] |= {key: value for key, value in old["optimizer"].items() if key == "psrt"}
                trainer.load_state_dict(state)
            torch.testing.assert_close(trainer.train(4), plain.train(4), rtol=0, atol=0)
        warns = is_old and RANK == 0 and SIZE > 1
        assert any("have not loaded the same checkpoint" in line for line in lines) == warns


def check_a_state_of_another_codec_is_left_unused_and_a_damaged_one_is_refused():
    (trainer := Trainer("optimizer")).train()
    saved = through_a_file(trainer.state_dict())
    (other := Trainer("optimizer", "onebit")).load_state_dict(saved)
    with logged() as lines:
        other.train()
    assert RANK or any("is unused" in line and "its state is of topk" in line for line in lines), lines
    saved["optimizer"]["psrt"]["states"]["optimizer"]["whole"]["codecs"]["tensors"]["2.weight"]["step"] += 1
    with pytest.raises(SetupError, match="damaged"):
        (fresh := Trainer("optimizer")).optimizer.load_state_dict(saved["optimizer"])
    assert not fresh.optimizer.state


def check_another_thread_saves_the_state():
    def save(trainer):
        state, saved = trainer.state_dict(), []
        (thread := threading.Thread(target=lambda: saved.append(through_a_file(state)))).start()
        thread.join()
        return saved[0]

    for way in ("ddp", "optimizer", "cross barrier"):
        assert_resumes(way, save, Trainer.load_state_dict)


def check_rank_0_may_load_a_models_state_for_all_before_wrapping():
    (trainer := Trainer("ddp")).train()
    saved = through_a_file(trainer.state_dict())
    resumed = Trainer("ddp", seed=1, before_wrapping=saved if RANK == 0 else None)
    resumed.optimizer.load_state_dict(saved["optimizer"])
    torch.testing.assert_close(resumed.train(2), trainer.train(2), rtol=0, atol=0)


def check_distributed_checkpoints_carry_it_with_every_option():
    def helpers(trainer, **options):
        return dict(
            zip(
                "mo", get_state_dict(trainer.model, trainer.optimizer, options=StateDictOptions(**options)), strict=True
            )
        )

    def put(trainer, state, **options):
        set_optimizer_state_dict(trainer.model, trainer.optimizer, state["o"], options=StateDictOptions(**options))
        set_model_state_dict(trainer.model, state["m"], options=StateDictOptions(**options))

    for way in ("ddp", "optimizer", "local steps"):
        for index, options in enumerate([{}, {"flatten_optimizer_state_dict": True, "cpu_offload": True}]):
            path = folder(f"{way} {index}")

            def load(trainer, _, options=options, path=path):
                dcp.load(state := helpers(trainer, **options), checkpoint_id=path)
                put(trainer, state, **options)

            assert_resumes(way, lambda t, o=options, p=path: dcp.save(helpers(t, **o), checkpoint_id=p), load)
        assert_resumes(
            way,
            lambda trainer: through_a_file(helpers(trainer, full_state_dict=True, cpu_offload=True)),
            lambda trainer, saved: put(trainer, saved, full_state_dict=True, broadcast_from_rank0=True),
        )


def check_a_distributed_checkpoint_of_the_optimizer_itself():
    def load(trainer, _):
        get_state_dict(trainer.model, trainer.optimizer)  # gives torch's state its keys
        dcp.load({"model": trainer.network, "optimizer": trainer.optimizer}, checkpoint_id=folder(trainer.way))

    def save(trainer):
        dcp.async_save({"model": trainer.network, "optimizer": trainer.optimizer}, checkpoint_id=folder(way)).result()

    for way in ("optimizer", "local steps"):
        assert_resumes(way, save, load)


def check_a_distributed_checkpoint_without_psrts_part_loads():
    bare = mlp(width=160)
    _, state = get_state_dict(bare, plain := torch.optim.Adam(bare.parameters(), 0.5))
    dcp.save({"helpers": state, "itself": plain}, checkpoint_id=folder("bare"))
    trainer = Trainer("local steps")
    _, state = get_state_dict(trainer.model, trainer.optimizer)
    dcp.load({"helpers": state, "itself": trainer.optimizer}, checkpoint_id=folder("bare"))
    assert state["param_groups"][0]["lr"] == trainer.optimizer.param_groups[0]["lr"] == 0.5


def check_what_a_codec_owes_outlasts_steps_that_do_not_use_its_parameter():
    network = torch.nn.Linear(100, 200)
    torch.nn.init.zeros_(network.weight)
    network.forward = lambda x: network.bias.sum() + (0 if x is None else (network.weight * x).sum())
    model = ps.DistributedDataParallel(network, compression="topk", find_unused_parameters=True)
    optimizer, gradient = torch.optim.SGD(network.parameters(), 1), batch(0, 0, 200, 100)
    for step, of_step in enumerate([gradient, None, None, None, gradient]):
        if step == 4:
            model.set_compression("none")
        optimizer.zero_grad()
        model(of_step).backward()
        optimizer.step()
    torch.testing.assert_close(network.weight.detach(), -2 * gradient)


def check_a_state_of_sums_and_one_of_means_owe_the_same():
    def paid(first, second):
        def wrapped(pace):
            weight = torch.zeros(200, 100, requires_grad=True)
            return weight, ps.DistributedOptimizer(torch.optim.SGD([weight], 1), None, "onebit", pace=pace)

        (before, saved), (after, loaded) = wrapped(first), wrapped(second)
        before.grad, after.grad = batch(0, 0, 200, 100), torch.zeros(200, 100)
        saved.step()
        first and saved.finish()
        loaded.load_compression_state_dict(saved.compression_state_dict())
        loaded.set_compression("none")
        loaded.step()
        second and loaded.finish()
        return (before + after).detach()

    for paces in itertools.product([None, ps.FirstK(SIZE)], repeat=2):
        torch.testing.assert_close(paid(*paces), -batch(0, 0, 200, 100))


def check_powersgds_residuals_do_not_drift_apart():
    """Or the ranks that are left when one runs out of batches would pay what they owe to each other."""
    gradient = torch.outer(torch.linspace(-1, 1, 200), torch.linspace(1, 2, 100))
    for _ in range(30):
        ps.push_pull(gradient * (1 + RANK), name="apart", compression="powersgd")
    if RANK == 0:
        mean = ps.push_pull(gradient, name="apart", compression="powersgd")
        torch.testing.assert_close(mean * SIZE, gradient, rtol=0, atol=1e-2)
    ps.join()


def check_models_that_are_dropped_are_freed():
    def holds_state():
        return [prefix for prefix in prefixes if f"{prefix}/2.weight" in ENGINE.states]

    earlier = set(sessions.current().wrappers)
    trainers = [Trainer(way) for way in WAYS]
    prefixes = set(sessions.current().wrappers) - earlier
    for trainer in trainers:
        trainer.train()
        loss_of(trainer.model(batch(9))).backward()
    trainers[WAYS.index("cross barrier")].optimizer.step()  # its updates stay owed
    weights = [weakref.ref(trainer.network[2].weight) for trainer in trainers]
    assert bool(holds_state()) == HAS_STATE
    del trainers, trainer
    gc.collect()
    assert [way for way, weight in zip(WAYS, weights, strict=True) if weight() is not None] == []
    eventually(lambda: not holds_state())


if __name__ == "__main__":
    run_checks(globals(), RANK)
