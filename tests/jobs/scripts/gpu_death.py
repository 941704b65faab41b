"""Rank 1 dies just as its machine's ranks have begun a collective."""

import os
import signal
import sys
from pathlib import Path

import torch

import psrt.torch as ps

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for

ps.init()
rig = rig_for(ps.rank())
ps.push_pull(torch.ones(1000), name="before")
if ps.rank() == 1:
    rig.device.current.queue.append(lambda: os.kill(os.getpid(), signal.SIGKILL))
ps.push_pull(torch.ones(1000), name="during")
