"""The Python time of a step on one rank: psrt's real hooks, engine and GPU pipeline, on a device that does nothing.

Each rank is a real process, and a real server answers them. Stand-ins call the hooks as DDP and FSDP would, and torch's
copies and collectives return at once. The time is the CPU time of all of rank 0's Python threads, with their native
calls and system calls. Only the copies to and from pinned memory are counted apart.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

import psrt.torch as ps
from psrt import _native
from psrt.compression.gpu_support import TILE
from psrt.cuda import machine, self_check
from psrt.cuda.device import Buffer
from psrt.torch._adapters.ddp import HookState, psrt_hook
from psrt.torch._autograd import shard_hooks
from psrt.torch._autograd.averager import Averager
from psrt.torch._autograd.hooks import watch_parameters
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.replicas import SameMachine, Shard
from psrt.torch._lockstep.exchange import Source
from psrt.torch._replica.choice import choose
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents, sessions
from psrt.torch._synchronizer.control import steer, synchronizer_for

SPECS = ["none", "rotate", "onebit", "topk", "thc"]
_LAYERS, _WARM_UP_STEPS, _BUCKET_BYTES = 24, 3, 25 << 20
Step = Callable[[], object]


def _nothing(*_: object, out: object = None, **__: object) -> Any:
    return out


class NullStream:
    launch = wait = _nothing

    def __init__(self) -> None:
        self._has_uploaded = False

    def allocate(self, nbytes: int) -> Buffer:
        return Buffer(None, 1 << 40, nbytes)

    def as_current(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def upload(self, pinned: Buffer, out: Buffer) -> None:
        self._has_uploaded = True

    def download(self, source: Buffer, pinned: Buffer) -> None:
        """Reports and ranges must not be the tables that an upload left in that buffer."""
        if self._has_uploaded:
            _fill(pinned)

    def record(self) -> Any:
        return _EVENT


class NullDevice:
    load_kernels = adopt_thread = follow = _nothing
    word = 0  # every payload is this, over and over

    def __init__(self, place: torch.device) -> None:
        self.identity = ps.local_rank()

    def stream(self) -> NullStream:
        return NullStream()

    def pinned(self, nbytes: int) -> tuple[Buffer, memoryview]:
        array = np.zeros(nbytes, np.uint8)
        return Buffer(array, array.ctypes.data, nbytes), array.data

    def mark(self) -> Any:
        return _EVENT

    def process_group(self, store: object, rank: int, size: int, seconds: float) -> Any:
        return SimpleNamespace(rank=lambda: rank, size=lambda: size, shutdown=_nothing, abort=_nothing)


_EVENT = SimpleNamespace(synchronize=_nothing)
_copying: defaultdict[int, float] = defaultdict(float)  # CPU seconds, by thread


def _counted_apart(copy: Callable[..., None]) -> Any:
    def timed(*arguments: object) -> None:
        started = time.thread_time()
        copy(*arguments)
        _copying[threading.get_ident()] += time.thread_time() - started

    return timed


@_counted_apart
def _fill(pinned: Buffer) -> None:
    """thc's headers count ranks, so its encoder's words are 1."""
    word = NullDevice.word * threading.current_thread().name.endswith("out")
    pinned.owner[: pinned.nbytes // 4 * 4].view(np.uint32).fill(word)


def _layers(width: int, shards: int) -> list[list[torch.Tensor]]:
    """A transformer's 288 parameters, whose memory is never touched."""
    # Rows of whole blocks need no mask, so thc's headers stay aligned with the null device's words.
    shapes = [shape for n in (3, 1, 4, 4) for shape in ((n * width * width // TILE, TILE), (n * width,))]
    shapes += [(width,)] * 4
    return [[torch.nn.Parameter(torch.empty(rows // shards, *rest)) for rows, *rest in shapes] for _ in range(_LAYERS)]


def _named(layers: Sequence[Sequence[torch.Tensor]]) -> list[tuple[str, torch.Tensor]]:
    return [(str(number), parameter) for number, parameter in enumerate(itertools.chain(*layers))]


def _ddp_step(spec: str, width: int) -> Step:
    named, groups = _named(_layers(width, 1)), [list[torch.Tensor]()]
    for _, parameter in named:
        groups += [[]] * (sum(p.nbytes for p in groups[-1]) >= _BUCKET_BYTES)
        groups[-1].append(parameter)
    table = Table(Group.everyone(sessions.current().engine), "model", named, None)
    state, buckets = HookState(steer(synchronizer_for(table, Source(), choose(spec), None))), list[Any]()
    for index, parameters in enumerate(groups):
        facts = index, parameters, torch.empty(sum(p.numel() for p in parameters)), parameters is groups[-1]
        answers = (itertools.repeat(fact).__next__ for fact in facts)
        buckets.append(SimpleNamespace(**dict(zip(("index", "parameters", "buffer", "is_last"), answers, strict=True))))
    (leaf := torch.zeros((), requires_grad=True)).register_hook(
        lambda _: [psrt_hook(state, b) for b in buckets].clear()
    )
    return leaf.backward


def _hsdp_step(spec: str, width: int) -> Step:
    engine, layers = sessions.current().engine, _layers(width, ps.local_size())
    replicas = Group(engine, tuple(range(ps.local_rank(), ps.size(), ps.local_size())))
    shard = Shard(f"shard {ps.local_rank()}", replicas, SameMachine(engine), Group.everyone(engine))
    owner = steer(synchronizer_for(Table(replicas, "model", _named(layers), shard), Source(), choose(spec), None))
    owner.table.use(choose(spec)._replace(min_bytes=0))
    watch_parameters(Averager(owner, 1), list(owner.table.names), shard_hooks.on_reduced_shard)
    groups: list[Any] = [SimpleNamespace(parameters=layer) for layer in layers]
    own = [[(parameter, torch.empty_like(parameter)) for parameter in layer] for layer in layers]

    @_counted_apart
    def as_fsdp(pairs: list[tuple[torch.Tensor, torch.Tensor]], reduces: bool) -> None:
        for parameter, gradient in pairs:
            parameter.grad = gradient if reduces else None

    def step() -> None:
        for group, pairs in zip(groups, own, strict=True):
            shard_hooks._before_fsdp_reduces(group)
            as_fsdp(pairs, True)
            for parameter in group.parameters:
                shard_hooks.on_reduced_shard(parameter)
            shard_hooks._after_fsdp_reduces()
        shard_hooks._on_fsdp_backward_end([], False)
        as_fsdp(list(itertools.chain(*own)), False)

    return step


def _cpu_seconds() -> float:
    clocks = (time.pthread_getcpuclockid(thread.ident) for thread in threading.enumerate() if thread.ident)
    return sum(map(time.clock_gettime, clocks)) - sum(_copying.values())


def _milliseconds(step: Step, steps: int) -> float:
    seconds = []
    for _ in range(_WARM_UP_STEPS + steps):
        before = _cpu_seconds()
        step()
        seconds.append(_cpu_seconds() - before)
    return 1000 * statistics.median(seconds[_WARM_UP_STEPS:])


def _install_null_device() -> None:
    patches: list[tuple[object, dict[str, Any]]] = [
        (residents, {"DEVICE_TYPE": "cpu", "open_device": NullDevice}),
        (self_check, {"fault_of": lambda *_: ""}),
        (machine, {"_reduce_scatter": _nothing, "_all_gather": _nothing}),
        (torch, dict.fromkeys(("cat", "div", "split_with_sizes_copy", "_foreach_copy_"), _nothing)),
        (torch.Tensor, {"zero_": lambda tensor: tensor}),
        (torch._utils, {"_flatten_dense_tensors": lambda tensors: torch.empty(sum(map(torch.numel, tensors)))}),
        (_native, {"copy": _counted_apart(_native.copy)}),
        (_native.Program, {"write_input": _counted_apart(_native.Program.write_input)}),
    ]
    for owner, replacements in patches:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)


def _work(options: argparse.Namespace) -> None:
    ps.init()
    _install_null_device()
    cells = []
    for spec in options.specs:
        NullDevice.word = int(spec == "thc")
        step = (_ddp_step if options.ways == ["ddp"] else _hsdp_step)(spec, options.width)
        cells.append(f"{_milliseconds(step, options.steps):.1f}")
    if ps.rank() == 0:
        print(f"| {options.ways[0]} | {' | '.join(cells)} |")
    ps.shutdown()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="+", default=["ddp", "hsdp"], choices=["ddp", "hsdp"])
    parser.add_argument("--specs", nargs="+", default=SPECS)
    parser.add_argument("--local-size", type=int, default=8)
    parser.add_argument("--width", type=int, default=512, help="of the transformer: 512 makes 76 M parameters")
    parser.add_argument("--steps", type=int, default=15)
    options = parser.parse_args()
    if os.environ.get("DMLC_ROLE") == "worker":
        return _work(options)
    print(f"ms of Python for {12 * _LAYERS} tensors, with {options.local_size} local ranks")
    print(f"| | {' | '.join(options.specs)} |", "|---" * (1 + len(options.specs)) + "|", sep="\n", flush=True)
    variables = {"BYTEPS_FORCE_DISTRIBUTED": "1", "PSRT_REPLICA_CHECK": "off", "PSRT_CODEC_CHECK_STEPS": "0"}
    for way in options.ways:
        counts = f"--workers={1 + (way == 'hsdp')}", "--servers=1", f"--local-size={options.local_size}"
        worker = [sys.executable, "-m", "benchmarks.null_device", *sys.argv[1:], "--ways", way]
        subprocess.run(
            [sys.executable, "-m", "psrt", "run", *counts, "--", *worker], env=os.environ | variables, check=True
        )


if __name__ == "__main__":
    main()
