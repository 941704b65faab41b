"""A worker without torch whose steps are a sleep and an exchange. Rank 1 is slow. It runs until the file exists."""

import os
import sys
import time

import numpy as np

from psrt import config
from psrt.protocol.messages import TensorSpec
from psrt.worker import engine
from psrt.worker.operation import Operation

worker = engine.start(config.for_worker())
while True:
    time.sleep(0.08 if worker.rank == 1 else 0.02)
    values, done = np.ones((256, 1024), np.float32), np.array([os.path.exists(sys.argv[1])], np.uint8)
    gradient = TensorSpec("weight", "float32", values.shape, "mean", "rotate")
    operations = [
        Operation(gradient, values.view(np.uint8).ravel().data, values.view(np.uint8).ravel().data),
        Operation(TensorSpec("done", "uint8", (1,), "max"), done.data, done.data),
    ]
    worker.submit(operations)
    worker.wait(operations)
    worker.count_step()
    if worker.stats.steps == int(os.environ.get("DIE_AFTER", -1)):
        time.sleep(1)
        os._exit(9)
    if done[0]:
        break
worker.close()
