"""Lets one check run on a real GPU or, given SHIM_LIBRARY, on the simulated one, whose tensors are the CPU's.

With SHIM_LIBRARY=none, that has no kernels.
"""

import contextlib
import os

import torch

from psrt.torch._runtime import residents
from psrt.torch._tuning import gpu_probes


class RealRig:
    simulated = False

    def __init__(self, number):
        self.place = torch.device("cuda", number % torch.cuda.device_count())
        torch.cuda.set_device(self.place)
        self.backend = "nccl"
        if os.environ.get("APART"):  # NCCL lets ranks share a GPU if it takes them for different hosts
            os.environ["NCCL_HOSTID"] = f"rank {number}"

    def open(self):
        device = residents.open_device(self.place)
        device.load_kernels()
        return device

    @contextlib.contextmanager
    def late(self, values):
        """A tensor that the current stream fills only after about half a second."""
        tensor = torch.full_like(values, float("nan"))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000_000)
            yield tensor.copy_(values)


class SimulatedRig:
    simulated, place, backend = True, torch.device("cpu"), "gloo"

    def __init__(self, number, library, gpus):
        from simulated import SimulatedGpu

        self.device = SimulatedGpu(library, number % gpus)

    def open(self):
        return self.device

    @contextlib.contextmanager
    def late(self, values):
        tensor = torch.full_like(values, float("nan"))
        self.device.current.queue.append(lambda: tensor.copy_(values))
        yield tensor


def rig_for(number):
    """`number` counts the GPUs, round and round."""
    if library := os.environ.get("SHIM_LIBRARY"):
        rig = SimulatedRig(number, None if library == "none" else library, int(os.environ.get("SHIM_GPUS", 1 << 20)))
        residents.DEVICE_TYPE, residents.open_device = "cpu", lambda _: rig.device
        gpu_probes.CODEC_SAMPLE = 64, 1024  # its kernels are slow
        return rig
    return RealRig(number)


@contextlib.contextmanager
def through_the_host():
    """As with PSRT_GPU_PIPELINE=0."""
    usual, residents.DEVICE_TYPE = residents.DEVICE_TYPE, "nothing"
    try:
        yield
    finally:
        residents.DEVICE_TYPE = usual
