"""Held-out loss against bytes on the wire, for every codec on two tasks.

Four workers' engines talk to a real scheduler and server. Their replicas would be identical, which is checked, so one
process computes all four gradients and takes one optimizer step. A contender `SPEC@RATE` uses plain SGD at that rate.
"""

import argparse
import contextlib
import dataclasses
import json
import math
import socket
import statistics
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.tasks import TASKS, Task
from psrt.compression.arrays import bytes_of
from psrt.compression.registry import BUILT_IN
from psrt.compression.rules import applied_spec
from psrt.compression.spec import parse_spec
from psrt.config import Config
from psrt.protocol.messages import TensorSpec
from psrt.service_process import ServiceProcess
from psrt.worker import engine
from psrt.worker.operation import Operation

WORKERS = 4
_MIN_COMPRESS_BYTES = 16384  # below the default, as the models are small
_VOTE_RATES = {"signsgd": "@1e-3", "signum": "@3e-4"}
CONTENDERS = [*(name + _VOTE_RATES.get(name, "") for name in BUILT_IN), "rotate:bits=1"]

Outcomes = dict[str, dict[str, dict[str, Any]]]  # by task, contender and seed


@contextlib.contextmanager
def _job() -> Iterator[list[engine.Engine]]:
    listener = socket.create_server(("127.0.0.1", 0))
    config = Config(machines=WORKERS, servers=1, scheduler_host="127.0.0.1", scheduler_port=listener.getsockname()[1])
    services = [ServiceProcess(config, "scheduler", listener), ServiceProcess(config, "server")]
    with ThreadPoolExecutor(WORKERS) as pool:
        engines = list(pool.map(engine.start, [dataclasses.replace(config, machine=m) for m in range(WORKERS)]))
        try:
            yield engines
        finally:
            list(pool.map(lambda worker: worker.close(), engines))
            for service in services:
                service.stop(finished=False)


def _train(task: Task, contender: str, seed: int) -> dict[str, float]:
    spec, _, rate = contender.partition("@")
    model, tensors = task.model(seed), []
    optimizer = torch.optim.SGD(model.parameters(), float(rate)) if rate else task.optimizer(model)
    for name, parameter in model.named_parameters():
        least = _MIN_COMPRESS_BYTES if parameter.dim() > 1 else math.inf
        applied = applied_spec(parse_spec(spec), "float32", parameter.numel(), least)
        tensors.append(TensorSpec(name, "float32", tuple(parameter.shape), "mean", applied))
    losses = [task.losses(model, rank, seed) for rank in range(WORKERS)]
    with _job() as engines:
        for step in range(task.steps):
            replicas = [
                [g.contiguous() for g in torch.autograd.grad(next(loss), [*model.parameters()])] for loss in losses
            ]
            operations = []
            for worker, gradients in zip(engines, replicas, strict=True):
                memories = [bytes_of(gradient.numpy()) for gradient in gradients]
                operations += [Operation(t, memory, memory) for t, memory in zip(tensors, memories, strict=True)]
                worker.submit(operations[-len(tensors) :])
            engines[0].wait(operations)
            for parameter, mean, other in zip(model.parameters(), replicas[0], replicas[1 + step % 3], strict=True):
                assert torch.equal(mean.view(torch.int32), other.view(torch.int32)), "replicas differ"
                parameter.grad = mean
            optimizer.step()
        moved = engines[0].stats
    bits = 8 / task.steps / sum(parameter.numel() for parameter in model.parameters())
    return {"loss": task.held_out_loss(model), "up": moved.bytes_sent * bits, "down": moved.bytes_received * bits}


def _mean(runs: dict[str, Any], key: str) -> float:
    return statistics.fmean(run[key] for run in runs.values())


def _print_table(outcomes: Outcomes, tasks: list[str], contenders: list[str]) -> None:
    print("| Codec |" + "".join(f" Bits up, down | {TASKS[task].title} |" for task in tasks))
    print("|---|" + "---|---|" * len(tasks))
    for contender in contenders:
        cells = []
        for runs in (outcomes[task][contender] for task in tasks):
            losses = [run["loss"] for run in runs.values()]
            cells.append(f"{_mean(runs, 'up'):.2f}, {_mean(runs, 'down'):.2f}")
            cells.append(f"{_mean(runs, 'loss'):.3f} ± {(max(losses) - min(losses)) / 2:.3f}")
        print(f"| `{contender}` | {' | '.join(cells)} |")


def _plot(outcomes: Outcomes, tasks: list[str], contenders: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5 * len(tasks), 5.5), layout="constrained")
    for column, task in enumerate(tasks, 1):
        axes = figure.add_subplot(1, len(tasks), column, xscale="log", title=TASKS[task].title)
        axes.set(xlabel="bits per parameter and step, in the fuller direction", ylabel="held-out loss at the last step")
        runs = outcomes[task]
        points = sorted(
            (max(_mean(runs[c], "up"), _mean(runs[c], "down")), _mean(runs[c], "loss"), c) for c in contenders
        )
        axes.axhline(_mean(runs["none"], "loss"), color="grey", linewidth=0.7)
        axes.scatter([bits for bits, *_ in points], [loss for _, loss, _ in points], s=14)
        axes.margins(0.08, 0.2)
        last = -math.inf
        for bits, loss, contender in points:  # labels stand upright, and move right until they are clear
            last = max(math.log(bits), last + 0.095)
            place: dict[str, Any] = {
                "xytext": (math.exp(last), loss + 0.02 * axes.viewLim.height),
                "arrowprops": {"arrowstyle": "-", "lw": 0.3},
            }
            axes.annotate(
                contender.partition("@")[0], (bits, loss), rotation=90, fontsize=8, ha="center", va="bottom", **place
            )
        axes.set_xticks([0.5, 1, 2, 4, 8, 16, 32], ["0.5", "1", "2", "4", "8", "16", "32"])
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=CONTENDERS)
    parser.add_argument("--task", choices=TASKS, action="append", help="both, by default")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, help="a file of JSON lines that keeps finished runs, to resume from")
    parser.add_argument("--plot", type=Path, help="where to draw loss against bytes; needs the contender none")
    options = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    tasks = options.task or list(TASKS)
    outcomes: Outcomes = {task: {contender: {} for contender in options.contenders} for task in tasks}
    lines = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    finished = {tuple(key): run for *key, run in map(json.loads, lines)}
    for name in tasks:
        task = TASKS[name]()
        for seed in range(options.seeds):
            for contender in options.contenders:
                if (run := finished.get((name, contender, seed))) is None:
                    run = _train(task, contender, seed)
                    if options.results:
                        with options.results.open("a") as file:
                            print(json.dumps([name, contender, seed, run]), file=file)
                outcomes[name][contender][str(seed)] = run
    _print_table(outcomes, tasks, options.contenders)
    if options.plot:
        _plot(outcomes, tasks, options.contenders, options.plot)


if __name__ == "__main__":
    main()
