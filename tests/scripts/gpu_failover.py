"""Rank 0 kills the server whose pid it is given, while the courier is taking a GPU transfer's payload."""

import os
import signal
import sys
from pathlib import Path

import torch

import psrt.torch as ps
from psrt.cuda.shares import DeviceTransfer

sys.path.append(str(Path(__file__).parents[1] / "gpu"))
from rig import rig_for, through_the_host

ps.init()
rig_for(ps.rank())
victims, ready_payload = [int(sys.argv[1])] * (ps.rank() == 0), DeviceTransfer.ready_payload


def after_killing(transfer, first, end):
    if transfer.operation.step == 1 and victims:
        os.kill(victims.pop(), signal.SIGKILL)
    return ready_payload(transfer, first, end)


DeviceTransfer.ready_payload = after_killing
for step in range(3):
    x = torch.randn(300, 300, generator=torch.Generator().manual_seed(10 * step + ps.rank()))
    got = ps.push_pull(x, name="device/x", compression="threshold:threshold=2")
    with through_the_host():
        assert torch.equal(got, ps.push_pull(x, name="host/x", compression="threshold:threshold=2"))
assert not victims
