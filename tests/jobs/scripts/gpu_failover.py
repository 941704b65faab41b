"""Rank 0 kills the server whose pid it is given, just as the GPU hands over a payload."""

import os
import signal
import sys
from pathlib import Path

import torch

import psrt.torch as ps
from psrt._native import TaskKind
from psrt.worker.core import Core

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for, through_the_host

ps.init()
rig_for(ps.rank())
victims, task_done = [int(sys.argv[1])] * (ps.rank() == 0), Core.task_done


def after_killing(core, task):
    if task.kind is TaskKind.encode and task.operations[0].step == 1 and victims:
        os.kill(victims.pop(), signal.SIGKILL)
    task_done(core, task)


Core.task_done = after_killing
for step in range(3):
    x = torch.randn(300, 300, generator=torch.Generator().manual_seed(10 * step + ps.rank()))
    got = ps.push_pull(x, name="device/x", compression="threshold:threshold=2")
    with through_the_host():
        assert torch.equal(got, ps.push_pull(x, name="host/x", compression="threshold:threshold=2"))
assert not victims
