"""One run with any choice of features, and the weights that one process says it must end with.

The loss is linear, so gradients are known, and an uncompressed step at the end sends the residuals.
"""

import contextlib
import functools
import io
import json
import os
import signal
import time

import torch
from combinations import LOCAL, ON_MODELS, STREAMING, name_of
from processes import eventually
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import psrt.torch as ps
from psrt.torch import elastic
from psrt.torch._adoption import optimizers, watching
from psrt.torch._synchronizer.control import HookControl
from psrt.torch._synchronizer.synchronizer import owner_of

FOUNDERS, VICTIM, SHORT, NEWCOMER = (0, 1, 2), 1, 2, 3  # machines
OVERFLOW, SAVED, REPLAYED, SERVER_DEATH, WORKER_DEATH, REGROUPING, JOIN, LAST = 2, 4, 6, 7, 10, 12, 14, 16  # steps
STEPS, RATE, DECAY, HEAVY, CLIPPED = LAST + 1, 0.5, 0.05, 2.0**20, 0.25
SHAPES = {"bias": (400,), "matrix": (64, 96), "rare": (64, 64), "rare_bias": (150,), "never": (151,)}
SHARDS = 2
HOOKED = "hook", "adopted"
FEEDBACK = "onebit", "topk", "powersgd"
STRAGGLING = "first_k", "quorum"
SPECS = {"topk": "topk:ratio=0.25"}
PACES = {
    "first_k": ps.FirstK(2),
    "async": ps.Async(),
    "local_steps": ps.LocalSteps(2, lr=1, momentum=0),
    "streaming": ps.LocalSteps(2, lr=1, momentum=0, fragments=2, delay=1),
    "quorum": ps.LocalSteps(2, lr=1, momentum=0, fragments=2, delay=1, quorum=2),
    "auto_pace": "auto",
}


class Doubling:
    @staticmethod
    def compress(tensor):
        return 2 * tensor.double(), tensor.dtype

    @staticmethod
    def decompress(tensor, dtype):
        return (tensor / 2).to(dtype)


def noise(shape, *seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(seed)))


def mostly_low_rank(shape, index, machine, step, part):
    alike = noise((shape[0], 1), index).sign() * noise(shape[1:], index, machine).sign()
    return alike + noise(shape, index, machine, step, part) / 4


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.kind, self.heavy = case, case["parameters"], nn.Parameter(torch.zeros(4))
        for index, (name, shape) in enumerate(SHAPES.items()):
            is_trained = self.kind != "frozen" or name in ("bias", "matrix")
            self.register_parameter(name, nn.Parameter(noise(shape, index), is_trained))
        if self.kind == "sparse":
            self.table = nn.Embedding.from_pretrained(torch.zeros(64, 64), freeze=False, sparse=True)

    def forward(self, machine, step, part):
        # This gradient sets the norm, so clipping scales every step by CLIPPED, and a residual keeps its weight.
        # In lockstep it all comes from one machine, so only clipping the mean does that.
        share = 1 if self.case["pace"] else len(members_at(self.case, step)) * (machine == 0)
        loss = self.heavy.mean() * 2 * HEAVY * share * (part == 0)
        for index, (name, shape) in enumerate(SHAPES.items()):
            # torch's join() goes on counting a parameter as used once it was, so here it stays in use.
            is_skipped = name == "never" or (name.startswith("rare") and (machine or (step % 3 and step < JOIN)))
            if self.kind != "unused" or not is_skipped:
                gradient = (mostly_low_rank if len(shape) > 1 else noise)(shape, index, machine, step, part)
                loss = loss + (getattr(self, name) * gradient).sum()
        if self.kind == "sparse":
            rows = torch.arange(machine, 48, 2 + step % 2)
            loss = loss + (self.table(rows) * mostly_low_rank((48, 64), 9, machine, step, part)[rows]).sum()
        return loss


def sgd(model, case):
    """Decay makes a weight's path matter, and shows a step on a gradient that should be None."""
    vectors, matrices = ([p for p in model.parameters() if p.dim() == dim] for dim in (1, 2))
    return torch.optim.SGD(
        [{"params": vectors, "weight_decay": 0 if case["pace"] else DECAY}, {"params": matrices}], RATE
    )


def clip(model):
    nn.utils.clip_grad_norm_([getattr(model, name) for name in ("heavy", *SHAPES)], CLIPPED * HEAVY)


def members_at(case, step):
    alive = [m for m in FOUNDERS if not (case["worker_death"] and m == VICTIM and step >= WORKER_DEATH)]
    return alive + [NEWCOMER] * (case["newcomer"] and step >= REGROUPING)


def has_batch(case, machine, step):
    return not (case["join"] and machine == SHORT and JOIN <= step < LAST)


def batches(case):
    """Each step that is not skipped, with the machines that take it."""
    for step in range(STEPS):
        if not (case["scaler"] and step in overflows(case)):
            yield step, [machine for machine in members_at(case, step) if has_batch(case, machine, step)]


def lone_steps(case):
    """For each batch: its weight in the job's result if nobody is late, and the change that it makes alone."""
    model = Model(case)
    for step, active in batches(case):
        weight = 1 if case["pace"] == "async" else 1 / len(active if case["pace"] else members_at(case, step))
        for machine in active:
            model.zero_grad()
            sum(model(machine, step, part) for part in range(1 + case["accumulation"])).backward()
            changes = {}
            for name, parameter in model.named_parameters():
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                rate = RATE * (CLIPPED if case["clipping"] and name != "table.weight" else 1)
                changes[name] = -rate * gradient.double().flatten()
            yield weight, changes


def in_lockstep(case):
    """The weights from torch alone."""
    model, parts = Model(case), range(1 + case["accumulation"])
    optimizer = sgd(model, case)
    for step, active in batches(case):
        optimizer.zero_grad()
        (sum(model(m, step, part) for m in active for part in parts) / len(members_at(case, step))).backward()
        if case["clipping"]:
            clip(model)
        optimizer.step()
    return model.state_dict()


def overflows(case):
    """With a pace, all ranks skip a whole period, so that their rounds stay in step."""
    return (OVERFLOW, OVERFLOW + 1) if case["pace"] else (OVERFLOW,)


machine_mesh = functools.cache(elastic.machine_mesh)  # a process can make only one


class Run:
    def __init__(self, case, machine, folder, services):
        self.case, self.machine, self.folder, self.services = case, machine, folder, services
        self.compression = Doubling if case["codec"] == "object" else SPECS.get(case["codec"], case["codec"])
        self.network = self.model = Model(case)
        self.finishes = 0
        if case["sharded"]:
            self._shard()
        self.optimizer = self._control = sgd(self.network, case)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=16.0, enabled=case["scaler"])
        self._wrap()
        if case["attach"] != "adopted":  # which finds both
            self.control.attach(self.optimizer, self.scaler)
        self.state = elastic.State(model=self.model, optimizer=self.optimizer, scaler=self.scaler)

    @property
    def control(self):
        if self.case["attach"] == "adopted":
            return HookControl(owner_of(self.optimizer.param_groups[0]["params"][0]))
        return self._control

    def _shard(self):
        """Both ranks of a machine have its batch."""
        if self.case["sharded"] == "over_all":
            mesh = init_device_mesh("cpu", (len(FOUNDERS) * SHARDS,))
        elif self.case["attach"] in HOOKED and not (self.case["worker_death"] or self.case["newcomer"]):
            mesh = init_device_mesh("cpu", (len(FOUNDERS), SHARDS), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = machine_mesh("cpu")
        fully_shard(self.network, mesh=mesh)

    def _wrap(self):
        case, compression, passes = self.case, self.compression, 1 + self.case["accumulation"]
        finds_unused = {"find_unused_parameters": case["parameters"] == "unused"}
        is_on_model = case["pace"] and case["attach"] in ON_MODELS and not case.get("pace_on_optimizer")
        pace = {"pace": PACES[case["pace"]]} if is_on_model else {}
        if case["attach"] == "ddp":
            self.model = self._control = ps.DistributedDataParallel(
                self.network, compression=compression, **pace, **finds_unused
            )
        elif case["attach"] == "adopted":
            watching.adopt(self.network, compression, *pace.values())
            optimizers.notice(self.optimizer)
            if not case["sharded"]:
                self.model = nn.parallel.DistributedDataParallel(self.network, **finds_unused)
        elif case["attach"] == "hook":
            if not case["sharded"]:
                self.model = nn.parallel.DistributedDataParallel(self.network, **finds_unused)
            self._control = ps.register_hook(self.model, compression, **pace)
        if (case["pace"] and not is_on_model) or case["attach"] == "optimizer":
            named = self.network.named_parameters()
            ps.DistributedOptimizer(self.optimizer, named, compression, passes, pace=PACES.get(case["pace"]))
        if case["attach"] == "cross_barrier":
            ps.CrossBarrier(self.network, self.optimizer, None, compression, passes)

    def straggle(self, step):
        """The first wait ends only if rounds have closed without this machine."""
        if step == 1:
            eventually((self.folder / "ahead").exists, 30)
        time.sleep(0.02)

    def step(self, step):
        case, is_ddp = self.case, self.model is not self.network
        is_poisoned = case["scaler"] and step in overflows(case) and (case["pace"] or self.machine == SHORT)
        self.optimizer.zero_grad()
        time.sleep(0.05 * (case["pace"] == "auto_pace"))  # so that its period is short
        if case["pace"] in STRAGGLING and self.machine == SHORT:
            self.straggle(step)
        for part in range(1 + case["accumulation"]):
            if case["sharded"] and case["attach"] in HOOKED:
                self.network.set_requires_gradient_sync(part == case["accumulation"])
            with self.model.no_sync() if is_ddp and part < case["accumulation"] else contextlib.nullcontext():
                loss = self.model(self.machine, step, part) * (torch.inf if is_poisoned else 1)
                self.scaler.scale(loss).backward()
        if case["clipping"]:
            self.scaler.unscale_(self.optimizer)
            clip(self.network)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def steps(self, first, end):
        for step in range(first, end):
            if has_batch(self.case, self.machine, step):
                self.step(step)

    def finish(self):
        if self.case["pace"]:
            self.control.finish()
            self.finishes += 1

    def weights(self):
        self.finish()
        state = self.network.state_dict().items()
        return {name: value.full_tensor() if self.case["sharded"] else value.clone() for name, value in state}

    def replay(self):
        """Saves, goes on, loads, and must go the same way again."""
        self.weights()
        torch.save(self.state.state_dict(), file := io.BytesIO())
        ps.barrier()
        self.steps(SAVED, REPLAYED)
        first = self.weights()
        self.state.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        self.steps(SAVED, REPLAYED)
        if self.case["pace"] not in ("async", "auto_pace", *STRAGGLING) and self.case["codec"] != "auto":  # by timing
            torch.testing.assert_close(self.weights(), first, rtol=0, atol=0)

    def send_residuals(self, step):
        self.weights()
        self.control.set_compression("none")
        self.step(step)
        self.weights()

    def step_before(self, death, step):
        """The dead take their residuals with them, so none may be left."""
        if self.case[death] and self.case["codec"] in FEEDBACK:
            self.send_residuals(step)
            self.control.set_compression(self.compression)
        else:
            self.step(step)

    def before_regrouping(self):
        case = self.case
        if case["worker_death"] or case["newcomer"]:
            self.state.sync()
        self.steps(0, SAVED)
        (self.folder / "ahead").touch()
        self.replay() if case["resume"] else self.steps(SAVED, REPLAYED)
        if case["scheduler_death"] and ps.rank() == 0:
            os.kill(self.services[1], signal.SIGKILL)
        self.step_before("server_death", REPLAYED)
        if case["scheduler_death"] and case["server_death"] and case["pace"]:
            ps.barrier()  # this rank's step may need no scheduler, so the successor could be killed while it takes over
        if case["server_death"] and ps.rank() == 0:
            os.kill(self.services[0], signal.SIGKILL)
        if case["server_death"] and case["pace"] in STRAGGLING:
            ps.barrier()  # or a round without rank 0 could leave a residual on that server first
        self.steps(SERVER_DEATH, WORKER_DEATH - 1)
        self.step_before("worker_death", WORKER_DEATH - 1)
        if case["worker_death"]:
            self.network.state_dict()  # CrossBarrier's last step is then complete
            if case["pace"] in STREAMING:  # or its steps since the last round would be lost
                self.finish()
            ps.barrier()
            if self.machine == VICTIM:
                os.kill(os.getpid(), signal.SIGKILL)
        self.steps(WORKER_DEATH, REGROUPING)

    def regroup(self):
        self.weights()
        (self.folder / "come").touch()
        expected = len(members_at(self.case, REGROUPING)) * ps.local_size()
        eventually(lambda: [self.state.sync(), ps.size()][1] == expected)

    def uneven_steps(self):
        if self.case["pace"] in LOCAL:  # a round weighs all its steps alike, and the reference each by its workers
            self.finish()
        is_ddp, divisor = self.model is not self.network, {"divide_by_initial_world_size": not self.case["pace"]}
        with self.model.join(**divisor) if is_ddp else contextlib.nullcontext():
            self.steps(JOIN, LAST)
        if not is_ddp and not self.case["pace"]:
            self.weights()
            ps.broadcast_parameters(self.network.state_dict(), ps.join())

    def train(self):
        if self.machine != NEWCOMER:
            self.before_regrouping()
        if self.case["worker_death"] or self.case["newcomer"]:
            self.regroup()
        self.steps(REGROUPING, JOIN)
        self.uneven_steps() if self.case["join"] else self.steps(JOIN, LAST)
        self.send_residuals(LAST)
        counts = {name: getattr(self.control, name) for name in ("rounds", "job_steps") if self.case["pace"]}
        return self.weights(), {**counts, "finishes": self.finishes}


def train(case, machine, folder, services):
    if machine == NEWCOMER:
        eventually((folder / "come").exists)
    ps.init()
    torch.save(Run(case, machine, folder, services).train(), folder / f"{machine}.{ps.local_rank()}.pt")


def collect_errors(cases, machine, folder, services):
    ps.init()
    errors = {}
    (folder / "ahead").touch()
    for case in sorted(cases, key=lambda case: case["attach"] not in HOOKED):  # machine_mesh() ends the job's group
        try:
            run = Run(case, machine, folder, services)
            run.uneven_steps() if case["join"] else run.step(0)
            run.finish()
            errors[name_of(case)] = "it was accepted"
        except Exception as error:
            errors[name_of(case)] = f"{type(error).__name__}: {error}"
        (folder / f"{machine}.{ps.local_rank()}.json").write_text(json.dumps(errors))


def work(task, machine, folder, services, variables):
    """A worker's process, which is forked from one that has imported torch."""
    os.environ.update(variables)
    log = os.open(folder / f"worker{machine}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    torch.set_num_threads(1)
    task(machine, folder, services)
    ps.shutdown()
