"""`auto` beside a twin whose steps alternate with its own, so that a noisy machine slows both alike.

On one machine and on unshaped links, the twin is on stock Gloo. On a slow link both are under `auto`, and only one
synchronises its batch norms. That job's two ranks on each host use the simulated device, without kernels.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn.functional as collectives
from torch import nn

import psrt.torch as ps
from benchmarks import plain_gpt
from benchmarks.unchanged import run_on_hosts
from psrt.sync import tuner

ROOT = Path(__file__).parents[1]
SETTINGS = "one machine", "unshaped", "synchronised norms"


class Norm(nn.BatchNorm1d):
    """torch's SyncBatchNorm refuses a CPU. As that does, this has one collective in each direction."""

    synchronises = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        moments = torch.stack([x.mean((0, 1)), x.square().mean((0, 1))])
        if self.synchronises:
            moments = collectives.all_reduce(moments) / dist.get_world_size()
        return (x - moments[0]) * (moments[1] - moments[0].square() + self.eps).rsqrt() * self.weight + self.bias


def _trainer(way: str, compression: str | None, synchronises: bool | None = None) -> Callable[[], None]:
    torch.manual_seed(0)
    network = plain_gpt.Gpt(width=256, depth=4, context=64)
    for block in network.blocks if synchronises is not None else ():
        block.norm2 = Norm(256, track_running_stats=False)
        block.norm2.synchronises = bool(synchronises)
    model, rows = plain_gpt.wrapped(network, way, torch.device("cpu")), plain_gpt.TEXT.unfold(0, 65, 1)
    if compression:
        ps.register_hook(model, compression)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step() -> None:
        model(rows[torch.randint(len(rows), (4,))]).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _work(setting: str, steps: int) -> None:
    dist.init_process_group("gloo")
    tuner._PATIENCE = tuner._PATIENCE_AFTER_DRIFT = 1 << 30  # or it would take its twin's steps for a change
    if setting == "synchronised norms":
        pairs = {"ddp": (_trainer("ddp", "auto", False), _trainer("ddp", "auto", True))}
    else:
        pairs = {
            way: (_trainer(way, None), _trainer(way, "auto")) for way in ("ddp", "hsdp")[: 1 + (setting == "unshaped")]
        }
    untimed = 10 if setting == "synchronised norms" else 32  # auto has decided by then
    for way, pair in pairs.items():
        for step in (pair[0],) * untimed + (pair[1],) * untimed:
            step()
        seconds: tuple[list[float], list[float]] = [], []
        for number in range(2 * steps):
            dist.barrier()
            started, which = time.perf_counter(), (number + 1) // 2 % 2
            pair[which]()
            seconds[which].append(time.perf_counter() - started)
        twin, own = (1000 * statistics.median(each) for each in seconds)
        if dist.get_rank() == 0:
            print(f"| {setting} | {way} | {twin:.1f} | {own:.1f} | {own / twin:.3f} |\n", end="")


def _output_of(setting: str, steps: int) -> str:
    script, path = [__file__, setting, f"--steps={steps}"], str(ROOT)
    if setting == "unshaped":
        return run_on_hosts(script, 1, None, PYTHONPATH=path).output
    if setting == "synchronised norms":
        return run_on_hosts(
            [ROOT / "tests/gpu/on_rig.py", *script], 2, 50e6, SHIM_LIBRARY="none", PYTHONPATH=path
        ).output
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", *script]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, env=os.environ | {"PYTHONPATH": path})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*", default=SETTINGS, help=", ".join(SETTINGS))
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    if "RANK" in os.environ:
        return _work(options.settings[0], options.steps)
    print("| Setting | Model | Twin, ms | auto, ms | Ratio |", "|---" * 5 + "|", sep="\n")
    for setting in options.settings:
        lines = _output_of(setting, options.steps).splitlines()
        print(*filter(re.compile(r"^\||chose|leaves|keeps").search, lines), sep="\n", flush=True)


if __name__ == "__main__":
    main()
