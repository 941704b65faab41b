"""Hosts a job of its own several times over, and prints what is left after each."""

import gc
import os
import threading
from pathlib import Path

import psutil
import torch

import psrt.torch as ps

for _ in range(3):
    ps.init()
    assert ps.push_pull(torch.ones(100_000)).sum() == 100_000 and len(psutil.Process().children()) == 2
    ps.shutdown()
    ps.shutdown()
    gc.collect()
    shared = Path("/proc/self/maps").read_text().count("memfd:psrt")
    print(len(psutil.Process().children()), threading.active_count() - 1, shared, len(os.listdir("/proc/self/fd")))
