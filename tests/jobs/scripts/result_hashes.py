"""result_hashes.py FOLDER: exchanges tensors with every codec, and each rank saves a digest of each one's results.

With KILL_SERVER_AT, rank 0 kills a server in the middle of that step, and only stateless codecs run.
"""

import hashlib
import json
import os
import sys
from pathlib import Path

import numpy as np
import psutil

from psrt import config
from psrt.compression.registry import BUILT_IN
from psrt.compression.spec import parse_spec
from psrt.compression.state import UNKNOWN_SCALE
from psrt.protocol.messages import TensorSpec
from psrt.worker import engine
from psrt.worker.operation import Operation

COMPOSED = [
    "rotate:bits=1", "rotate:bits=3,block=1024,passes=1", "rotate:bits=4,block=32", "rotate:feedback=1",
    "topk:feedback=worker", "onebit:feedback=server", "quant:feedback=1,bits=3", "topk:values=8,block=65536",
    "topk:downlink=union", "topk:downlink=none", "rotate:downlink=topk,downlink.ratio=0.2", "adaq:downlink=union",
    "quant:downlink=u8bit", "efsignsgd:momentum=0.5", "dgc:momentum=0.9,warmup=0", "dgc:warmup=2,clip=0.1",
    "dgc:clip=rms", "powersgd:warmup=1,momentum=0.5", "powersgd:clip=0.5", "thc:dense_warmup=1,bits=2",
    "thc:momentum=0.5,clip=0.5", "onebit:warmup=2", "randomk:rescale=1,seed=7", "onebit:beta=0.5,gamma=2.0",
    "dithering:levels=3,partition=natural", "none:momentum=0.9", "threshold:feedback=0", "sparse:block=8",
]  # fmt: skip
# The shape, dtype and operation of each codec's tensors.
FORMS = [((523, 131), "float32", "mean"), ((9001,), "float16", "sum"), ((70, 99), "float64", "mean")]
EXACT = [("int64", "sum"), ("int8", "max"), ("uint8", "bxor"), ("float32", "min"), ("complex64", "mean")]
# A loss scale for each step. The third overflows on one rank.
SCALES = [UNKNOWN_SCALE, 2.0, 4.0, 4.0, 2.0]
OVERFLOW_STEP = 2

kill_at = int(os.environ.get("KILL_SERVER_AT", -1))
worker = engine.start(config.for_worker())
specs = [spec for spec in (*BUILT_IN, *COMPOSED) if kill_at < 0 or not parse_spec(spec).server_feedback]
specs.remove("sparseloco")  # it takes no sums, and version 0.1.0 did not have it
tensors = [TensorSpec(f"m/{spec} {form[1]}", form[1], form[0], form[2], spec) for spec in specs for form in FORMS]
tensors += [TensorSpec(f"{op} of {dtype}", dtype, (20_001,), op) for dtype, op in EXACT]
digests = {tensor.name: hashlib.sha256() for tensor in tensors}

for step, scale in enumerate(SCALES):
    results = []
    for tensor in tensors:
        whole = np.random.default_rng([worker.rank, step]).integers(-100, 100, tensor.shape)
        values = (whole if "int" in tensor.dtype else whole * np.abs(whole) / 9973).astype(tensor.dtype)
        values[3::7] = 0
        if step == OVERFLOW_STEP and worker.rank == worker.size - 1 and tensor.codec != "none":
            values.flat[17] = np.inf
        results.append(values)
    memories = [values.reshape(-1).view(np.uint8).data for values in results]
    operations = [Operation(t, memory, memory, scale=scale) for t, memory in zip(tensors, memories, strict=True)]
    worker.submit(operations)
    if step == kill_at and worker.rank == 0:
        operations[3].wait()
        next(p for p in psutil.Process().parent().children() if p.environ()["DMLC_ROLE"] == "server").kill()
    worker.wait(operations)
    for tensor, values, operation in zip(tensors, results, operations, strict=True):
        finite = np.isfinite(values)  # CPUs differ in the NaNs that they make
        digests[tensor.name].update(np.where(finite, values, 0).tobytes() + finite.tobytes())
        digests[tensor.name].update(bytes([operation.finite]))

found = {name: digest.hexdigest()[:12] for name, digest in digests.items()}
Path(sys.argv[1], f"{worker.rank}.json").write_text(json.dumps(found))
worker.close()
