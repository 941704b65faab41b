"""gpu_endings.py save|interrupt: how a script ends while the other rank has left, or is late."""

import _thread
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch

import psrt.torch as ps

sys.path.append(str(Path(__file__).parents[2] / "gpu"))
from rig import rig_for


def backward_as_on_a_gpu(loss):
    """There it runs on a thread that Python did not start, while this one waits in native code."""
    if not rig.simulated:
        return loss.backward()
    ended = torch.futures.Future()

    def run():
        try:
            loss.backward()
        finally:
            ended.set_result(None)

    _thread.start_new_thread(run, ())
    ended.wait()


ps.init()
rig = rig_for(ps.rank())
model = ps.DistributedDataParallel(torch.nn.Linear(300, 300).to(rig.place), compression="topk")
for _ in range(2):
    model(torch.randn(4, 300, device=rig.place)).square().sum().backward()
if sys.argv[1] == "save" and ps.rank() == 0:
    time.sleep(1.5)
    print("ranks with residuals:", int(model.compression_state_dict()["tensors"]["weight"]["residual"].any(1).sum()))
elif sys.argv[1] == "interrupt":
    loss = model(torch.randn(4, 300, device=rig.place)).sum()
    if ps.rank() == 0:
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        started = time.monotonic()
        try:
            backward_as_on_a_gpu(loss)
        except KeyboardInterrupt:
            print("interrupted" if time.monotonic() - started < 30 else "too late", flush=True)
            os._exit(3)
    time.sleep(60)
