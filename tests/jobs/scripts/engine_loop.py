"""A worker without torch, which starts quickly: sums tensors for the given number of rounds."""

import ctypes
import os
import sys

import numpy as np

from psrt import config, log
from psrt.launch.entry import exit_code_of
from psrt.protocol.messages import TensorSpec
from psrt.worker import engine
from psrt.worker.operation import Operation


def main():
    settings = config.for_worker()
    log.configure(settings.log_level)
    worker = engine.start(settings)
    for index in range(int(sys.argv[1])):
        values = np.full(int(os.environ.get("LENGTH", 100_000)), worker.rank + 1, np.float32)
        memory = values.view(np.uint8).data
        operations = [Operation(TensorSpec("values", "float32", values.shape, "sum"), memory, memory)]
        worker.submit(operations)
        worker.wait(operations)
        assert (values == worker.size * (worker.size + 1) / 2).all()
        if index == 0:
            if "FORK" in os.environ and not os.fork():
                ctypes.CDLL(None).sleep(20)
                os._exit(0)
            print(f"running as rank {worker.rank} of {worker.size}, {worker.stats.shared_memory_bytes_sent} shared")
            ctypes.PyDLL(None).sleep(int(os.environ.get("HOLD_GIL", 0)))
    worker.close()


sys.exit(exit_code_of(main))
