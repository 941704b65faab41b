"""BYTEPS_THREADPOOL_SIZE."""

import sys

from processes import psrt_run

WORKER = """
import hashlib, pathlib, numpy as np
from psrt import config
from psrt.protocol.messages import TensorSpec
from psrt.worker import engine
from psrt.worker.operation import Operation

worker, digest = engine.start(config.for_worker()), hashlib.sha256()
random = np.random.default_rng(worker.rank)
for codec in 2 * ["bf16", "rotate", "onebit", "topk"]:
    values = random.standard_normal((1001, 999), np.float32)
    operations = [Operation(TensorSpec(codec, "float32", values.shape, "mean", codec), *[values.data.cast("B")] * 2)]
    worker.submit(operations)
    worker.wait(operations)
    digest.update(values)
threads = [name.read_text() for name in pathlib.Path("/proc/self/task").glob("*/comm")]
print(digest.hexdigest(), any("psrt-codec" in name for name in threads))
worker.close()
"""


def test_codec_threads_share_the_work_and_change_no_bit():
    def outcomes(threads):
        done = psrt_run([sys.executable, "-c", WORKER], BYTEPS_THREADPOOL_SIZE=threads)
        return {tuple(line.split()[-2:]) for line in done.stdout.splitlines()}

    ((digest, pooled),) = outcomes(1)
    assert pooled == "False" and outcomes(3) == {(digest, "True")}
