"""stored_files.py write|resume FOLDER: uses only what version 0.1.0 had, which wrote tests/jobs/released.

`write` trains, stores each kind of file, and notes how training went on. `resume` must go on the same way.
"""

import dataclasses
import json
import sys
from pathlib import Path

import numpy as np
import torch

import psrt.torch as ps
from psrt.compression.quantizers import Rotate

Rotate.settings["passes"] = dataclasses.replace(
    Rotate.settings["passes"], default=1
)  # as in the run that is the oracle

SPECS = [
    "onebit", "efsignsgd", "signum", "topk", "dgc:momentum=0.9,warmup=0", "threshold", "randomk", "adaq", "powersgd",
    "rotate:feedback=1", "quant:feedback=1", "thc:momentum=0.5", "none:momentum=0.9",
]  # fmt: skip
PACES = {"local steps": ps.LocalSteps(2, lr=0.7, momentum=0.9), "first k": ps.FirstK(2)}


class Known(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.bias = torch.nn.Parameter(torch.zeros(24, 20)), torch.nn.Parameter(torch.zeros(3))

    def forward(self, step):
        draws = np.random.RandomState([ps.rank(), step])
        return sum(
            (p * torch.from_numpy(draws.randint(-99, 99, p.shape) / 1024).float()).sum() for p in self.parameters()
        )


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def wrapped(compression):
    model = ps.DistributedDataParallel(Known(), compression=compression)
    model.attach(optimizer := torch.optim.SGD(model.parameters(), 0.5))
    return model, optimizer


def paced(name):
    model = Known()
    optimizer = torch.optim.SGD(model.parameters(), 0.5, momentum=0.5 * (name == "first k"))
    return model, ps.DistributedOptimizer(optimizer, model.named_parameters(), pace=PACES[name])


def next_steps(model, optimizer, steps):
    return [train(model, optimizer, [step]) for step in steps]


def write(folder):
    stored = {}
    for spec in SPECS:
        train(*(trainer := wrapped(spec)), range(2))
        state = {"weights": trainer[0].module.state_dict(), "codecs": trainer[0].compression_state_dict()}
        stored[spec] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state)
        stored[spec]["next"] = next_steps(*trainer, [2, 3])
    for name in PACES:
        train(*(trainer := paced(name)), range(4))
        trainer[1].finish()
        state = {"weights": trainer[0].state_dict(), "optimizer": trainer[1].state_dict()}
        stored[name] = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, state)
        stored[name]["next"] = next_steps(*trainer, [4, 5])[1:]
        trainer[1].finish()
    model, optimizer = wrapped({"matrix": "rotate:bits=3"})
    model.save_plan(folder / "plan.json")
    stored["plan"] = {"next": next_steps(model, optimizer, [0, 1])}
    train(*(trainer := wrapped("auto")), range(9))
    trainer[0].save_profile(folder / "profile.json")
    if ps.rank() == 0:
        torch.save(stored, folder / "states.pt")


def resume(folder):
    stored, verdicts = torch.load(folder / "states.pt", weights_only=True), {}

    def compare(name, got):
        errors = [float((a - b).abs().max()) for a, b in zip(got, stored[name]["next"], strict=True)]
        verdicts[name] = errors

    for spec in SPECS:
        model, optimizer = wrapped(spec)
        model.module.load_state_dict(stored[spec]["weights"])
        model.load_compression_state_dict(stored[spec]["codecs"])
        compare(spec, next_steps(model, optimizer, [2, 3]))
    for name in PACES:
        model, optimizer = paced(name)
        model.load_state_dict(stored[name]["weights"])
        optimizer.load_state_dict(stored[name]["optimizer"])
        compare(name, next_steps(model, optimizer, [4, 5])[1:])
        optimizer.finish()
    # Between two machines the way down no longer adds error, so the oracle is the rule that the plan was saved from.
    stored["plan"]["next"] = next_steps(*wrapped({"matrix": "rotate:bits=3"}), [0, 1])
    compare("plan", next_steps(*wrapped(folder / "plan.json"), [0, 1]))
    if ps.rank() == 0:
        print("errors", json.dumps(verdicts))


ps.init()
{"write": write, "resume": resume}[sys.argv[1]](Path(sys.argv[2]))
