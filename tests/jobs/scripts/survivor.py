"""survivor.py FOLDER: trains without torch until FOLDER/stop exists, and logs a digest of every step's results."""

import hashlib
import os
import sys
import time
from pathlib import Path

import numpy as np

from psrt import config, log
from psrt.launch.entry import exit_code_of
from psrt.protocol.messages import TensorSpec
from psrt.worker import engine
from psrt.worker.operation import Operation

CODECS = os.environ.get("CODECS", "none rotate").split()


def gradient(rank, step):
    return np.random.default_rng([rank, step % 4]).standard_normal(int(os.environ.get("ELEMENTS", 100_000)), np.float32)


def in_place(name, values, op, codec="none"):
    memory = values.view(np.uint8).data
    return Operation(TensorSpec(name, str(values.dtype), values.shape, op, codec), memory, memory)


def main():
    settings = config.for_worker()
    log.configure(settings.log_level)
    worker, stop = engine.start(settings), np.zeros(2, np.int64)
    for step in range(10**9):
        if "BARRIERS" in os.environ:  # so that no step ends without a scheduler
            worker.sync() if settings.min_workers else worker.barrier()
        stop[0], results = Path(sys.argv[1], "stop").exists(), [gradient(worker.rank, step) for _ in CODECS]
        operations = [in_place(codec, values, "mean", codec) for codec, values in zip(CODECS, results, strict=True)]
        if stop[1]:
            operations.append(in_place("large", np.ones(1 << 24, np.float32), "mean", "onebit"))
        stop[1] = Path(sys.argv[1], "grow").exists() and not stop[1]
        worker.submit(operations := [*operations, in_place("stop", stop, "max")])
        worker.wait(operations)
        print("step", step, hashlib.sha1(np.array(results)).hexdigest())
        if stop[0]:
            return worker.close()
        time.sleep(0.01)


if __name__ == "__main__":
    sys.exit(exit_code_of(main))
