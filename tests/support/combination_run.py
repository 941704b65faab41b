"""One run with any choice of features, and the weights that one process says it must end with.

The loss is linear, so gradients are known, and what a codec still owes can be added at the end.
"""

import contextlib
import io
import os
import signal
import time

import torch
from combinations import STREAMING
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
OVERFLOW, SAVED, REPLAYED, SERVER_DEATH, WORKER_DEATH, REGROUPING, JOIN, LAST = 2, 4, 6, 7, 8, 10, 12, 14  # steps
STEPS, RATE, DECAY, MAX_NORM = 16, 0.5, 0.05, 3.0
SHAPES = {"bias": (400,), "matrix": (64, 96), "rare": (64, 64), "rare_bias": (30,), "never": (5,)}
SHARDS = 2
HOOKED = "hook", "adopted"
SPECS = {"topk": "topk:ratio=0.25"}
PACES = {
    "first_k": ps.FirstK(4),
    "async": ps.Async(),
    "local_steps": ps.LocalSteps(2, lr=1, momentum=0),
    "streaming": ps.LocalSteps(2, lr=1, momentum=0, fragments=2, delay=1),
    "quorum": ps.LocalSteps(2, lr=1, momentum=0, fragments=2, delay=1, quorum=4),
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


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        for index, (name, shape) in enumerate(SHAPES.items()):
            start = noise(shape, index) * (1e-3 if len(shape) > 1 else 1)
            self.register_parameter(name, nn.Parameter(start, kind != "frozen" or name in ("bias", "matrix")))
        if kind == "sparse":
            self.table = nn.Embedding.from_pretrained(torch.zeros(64, 64), freeze=False, sparse=True)

    def forward(self, machine, step, part):
        loss = 0
        for index, (name, shape) in enumerate(SHAPES.items()):
            # torch's join() goes on counting a parameter as used once it was, so here it stays in use.
            is_skipped = name == "never" or (name.startswith("rare") and (machine or (step % 3 and step < JOIN)))
            if self.kind != "unused" or not is_skipped:
                gradient = noise(shape, index, machine, step, part)
                if len(shape) > 1:  # mostly of low rank, and too small to move the norm that is clipped
                    gradient = (
                        noise((shape[0], 1), index).sign() * noise(shape[1:], index, machine).sign() + gradient / 4
                    ) / 1e4
                loss = loss + (getattr(self, name) * gradient).sum()
        if self.kind == "sparse":
            rows = torch.arange(machine, 48, 2 + step % 2)
            loss = loss + (self.table(rows) * noise((64,), machine).sign()).sum() / 1e4
        return loss


def sgd(model, case):
    """Decay makes a weight's path matter, and shows a step on a gradient that should be None."""
    vectors, matrices = ([p for p in model.parameters() if p.dim() == dim] for dim in (1, 2))
    return torch.optim.SGD(
        [{"params": vectors, "weight_decay": 0 if case["pace"] else DECAY}, {"params": matrices}], RATE
    )


def clip(model):
    nn.utils.clip_grad_norm_([getattr(model, name) for name in SHAPES], MAX_NORM)


def members_at(case, step):
    alive = [m for m in FOUNDERS if not (case["worker_death"] and m == VICTIM and step >= WORKER_DEATH)]
    return alive + [NEWCOMER] * (case["newcomer"] and step >= REGROUPING)


def has_batch(case, machine, step):
    return not (case["join"] and machine == SHORT and JOIN <= step < LAST)


def reference(case):
    model, parts = Model(case["parameters"]), range(1 + case["accumulation"])
    optimizer = sgd(model, case)

    def step_on(machines, step, divisor, rate):
        optimizer.zero_grad()
        (sum(model(machine, step, part) for machine in machines for part in parts) / divisor).backward()
        if case["clipping"]:
            clip(model)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()

    for step in range(STEPS):
        members = members_at(case, step)
        active = [machine for machine in members if has_batch(case, machine, step)]
        if case["scaler"] and step in overflows(case):
            continue
        if case["pace"]:
            for machine in active:
                step_on([machine], step, 1, RATE if case["pace"] == "async" else RATE / len(active))
        else:
            step_on(active, step, len(members), RATE)
    return model.state_dict()


def overflows(case):
    """With a pace, all ranks skip a whole period, so that their rounds stay in step."""
    return (OVERFLOW, OVERFLOW + 1) if case["pace"] else (OVERFLOW,)


class Run:
    def __init__(self, case, machine, folder, services):
        self.case, self.machine, self.folder, self.services = case, machine, folder, services
        self.network = self.model = Model(case["parameters"])
        if case["sharded"]:
            self._shard()
        self.optimizer = self.control = sgd(self.network, case)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=16.0, enabled=case["scaler"])
        self._wrap()
        if case["attach"] != "adopted":  # which finds both
            self.control.attach(self.optimizer, self.scaler)
        self.state = elastic.State(model=self.model, optimizer=self.optimizer, scaler=self.scaler)

    def _shard(self):
        """Both ranks of a machine have its batch."""
        if self.case["attach"] in HOOKED and not (self.case["worker_death"] or self.case["newcomer"]):
            mesh = init_device_mesh("cpu", (len(FOUNDERS), SHARDS), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = elastic.machine_mesh("cpu")
        fully_shard(self.network, mesh=mesh)

    def _wrap(self):
        case, passes = self.case, 1 + self.case["accumulation"]
        compression = Doubling if case["codec"] == "object" else SPECS.get(case["codec"], case["codec"])
        finds_unused = {"find_unused_parameters": case["parameters"] == "unused"}
        if case["attach"] == "ddp":
            self.model = self.control = ps.DistributedDataParallel(
                self.network, compression=compression, **finds_unused
            )
        elif case["attach"] == "adopted":
            watching.adopt(self.network, compression)
            optimizers.notice(self.optimizer)
            if not case["sharded"]:
                self.model = nn.parallel.DistributedDataParallel(self.network, **finds_unused)
        elif case["attach"] == "hook" and case["sharded"]:
            self.control = ps.register_hook(self.network, compression)
        elif case["attach"] == "hook":
            self.model = nn.parallel.DistributedDataParallel(self.network, **finds_unused)
            self.control = ps.register_hook(self.model, compression)
        if case["pace"] or case["attach"] == "optimizer":
            named = self.network.named_parameters()
            ps.DistributedOptimizer(self.optimizer, named, compression, passes, pace=PACES.get(case["pace"]))
        if case["attach"] == "cross_barrier":
            ps.CrossBarrier(self.network, self.optimizer, None, compression, passes)

    def step(self, step):
        case, is_ddp = self.case, self.model is not self.network
        is_poisoned = case["scaler"] and step in overflows(case) and (case["pace"] or self.machine == SHORT)
        self.optimizer.zero_grad()
        time.sleep(0.05 * (case["pace"] == "auto_pace"))  # so that its period is short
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

    def weights(self):
        if self.case["pace"]:
            self.optimizer.finish()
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
        if self.case["pace"] not in ("async", "quorum", "auto_pace") and self.case["codec"] != "auto":  # by timing
            torch.testing.assert_close(self.weights(), first, rtol=0, atol=0)

    def before_regrouping(self):
        case = self.case
        if case["worker_death"] or case["newcomer"]:
            self.state.sync()
        self.steps(0, SAVED)
        self.replay() if case["resume"] else self.steps(SAVED, REPLAYED)
        if case["scheduler_death"] and ps.rank() == 0:
            os.kill(self.services[1], signal.SIGKILL)
        self.steps(REPLAYED, SERVER_DEATH)
        if case["scheduler_death"] and case["server_death"] and case["pace"] == "async":
            ps.barrier()  # its steps need no scheduler, so the successor could be killed while it takes over
        if case["server_death"] and ps.rank() == 0:
            os.kill(self.services[0], signal.SIGKILL)
        self.steps(SERVER_DEATH, WORKER_DEATH)
        if case["worker_death"]:
            self.network.state_dict()  # CrossBarrier's last step is then complete
            self.end_period()
            # FirstK goes on without a rank that was long in a barrier, until it hears that the rank works again.
            ps.barrier(), ps.barrier()
            if self.machine == VICTIM:
                os.kill(os.getpid(), signal.SIGKILL)
        self.steps(WORKER_DEATH, REGROUPING)

    def regroup(self):
        self.weights()
        (self.folder / "come").touch()
        expected = len(members_at(self.case, REGROUPING)) * ps.local_size()
        eventually(lambda: [self.state.sync(), ps.size()][1] == expected)

    def end_period(self):
        """A round weighs all its steps alike, and the reference weighs each by the workers that took it."""
        if self.case["pace"] in STREAMING:
            self.optimizer.finish()

    def uneven_steps(self):
        self.end_period()
        is_ddp = self.model is not self.network
        with self.model.join() if is_ddp else contextlib.nullcontext():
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
        self.weights()
        if self.case["attach"] == "adopted":
            self.control = HookControl(owner_of(self.optimizer.param_groups[0]["params"][0]))
        self.control.set_compression("none")
        self.steps(LAST, STEPS)
        return self.weights()


def work(case, machine, folder, services, variables):
    """A worker's process, which is forked from one that has imported torch."""
    os.environ.update(variables)
    log = os.open(folder / f"worker{machine}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1), os.dup2(log, 2)
    torch.set_num_threads(1)
    if machine == NEWCOMER:
        eventually((folder / "come").exists)
    ps.init()
    torch.save(Run(case, machine, folder, services).train(), folder / f"{machine}.{ps.local_rank()}.pt")
    ps.shutdown()
