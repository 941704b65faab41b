"""One worker's part of `psrt bench`."""

import functools
import os
import socket
import statistics
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

import psrt.torch as ps
from psrt.bench.devices import Gpus, deal_out
from psrt.bench.turns import take_turns
from psrt.errors import SetupError
from psrt.observe.recorder import clock_identity
from psrt.tables import size
from psrt.torch._runtime import sessions


def _why_exact(tensor_bytes: int) -> str:
    config = sessions.current().engine.config
    if not config.uses_servers:
        return "a job of one machine compresses nothing"
    if tensor_bytes < config.min_compress_bytes:
        return f"tensors under {config.min_compress_bytes} bytes stay exact"
    return ""


def measure(mib: float, specs: Sequence[str], repeats: int, with_peer: bool) -> None:
    ps.init()
    visible = " ".join(os.environ.get(f"{maker}_VISIBLE_DEVICES", "") for maker in ("CUDA", "NVIDIA"))
    own = Gpus(f"{socket.gethostname()} {clock_identity()}", visible, torch.cuda.device_count())
    gpu, backend = deal_out(ps.allgather_object(own), ps.rank())
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    length = max(1, int(mib * 2**18))
    width = 1 << min(10, length.bit_length() // 2)
    try:
        values = torch.randn(length // width, width, device=device)
    except RuntimeError:
        raise SetupError(f"--mib {mib:g} does not fit in this {device.type.upper()}'s memory") from None
    if (reason := _why_exact(values.nbytes)) and list(specs) != ["none"]:
        specs = ["none"]
        if ps.rank() == 0:
            print(f"No codec is timed: {reason}.")
    tensor, sent = values.clone(), {}

    def finished(reduce: Callable[[], object]) -> None:
        reduce()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def through_psrt(spec: str) -> None:
        before = ps.stats()
        ps.push_pull_inplace(tensor, name=f"bench {spec}", compression=spec)
        sent[f"psrt {spec}"] = (ps.stats() - before).bytes_sent

    reductions: dict[str, Callable[[], object]] = {}
    if with_peer:
        reductions[backend] = functools.partial(dist.all_reduce, tensor, group=dist.new_group(backend=backend))
    reductions |= {f"psrt {spec}": functools.partial(through_psrt, spec) for spec in specs}
    contenders = {name: functools.partial(finished, reduce) for name, reduce in reductions.items()}
    seconds = take_turns(contenders, repeats, before=lambda: finished(lambda: tensor.copy_(values)))
    if ps.rank() == 0:
        print(f"{tensor.nbytes / 2**20:.3g} MiB on {device.type}, {ps.size()} ranks; median of {repeats}")
        column = max(map(len, seconds))
        print(f"{'':<{column}}{'time':>12}{'faster':>9}{'gradient':>15}{'rank 0 sent':>14}")
        first = statistics.median(next(iter(seconds.values())))
        for name, times in seconds.items():
            median, pushed = statistics.median(times), f"{size(sent[name]):>14}" if name in sent else ""
            rate = 8e-9 * tensor.nbytes / median
            print(f"{name:<{column}}{1000 * median:9.1f} ms{first / median:8.2f}x{rate:8.2f} Gbit/s{pushed}")
    ps.shutdown()
