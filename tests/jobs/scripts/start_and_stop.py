"""Hosts a job of its own several times over, and prints what is left after each."""

import contextlib
import gc
import os
import threading
from pathlib import Path

import psutil
import torch

import psrt.torch as ps
from psrt.torch._runtime import sessions


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


for _ in range(3):
    ps.init()
    assert ps.push_pull(torch.ones(100_000)).sum() == 100_000
    services = [service.pid for service in sessions.current()._services]
    assert len(services) == 2 and all(map(is_running, services))
    ps.shutdown()
    ps.shutdown()
    gc.collect()
    shared = Path("/proc/self/maps").read_text().count("memfd:psrt")
    print(sum(map(is_running, services)), threading.active_count() - 1, shared, len(os.listdir("/proc/self/fd")))
