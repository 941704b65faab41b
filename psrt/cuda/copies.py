"""The tasks that torch does without psrt's kernels: moves to and from the host, and casts."""

import operator
from collections.abc import Sequence

import torch

from psrt._native import Copying, Kind, Task
from psrt.cuda.device import buffer_of
from psrt.cuda.ring import PinnedRing

DTYPES = {Kind.float16: torch.float16, Kind.bfloat16: torch.bfloat16, Kind.float32: torch.float32}


def _empty(count: int, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device=like.device)


def join(runs: Sequence[torch.Tensor], out: torch.Tensor) -> None:
    """End to end. A `cat` that also cast would launch a kernel for each run."""
    if runs[0].dtype == out.dtype:
        torch.cat(list(runs), out=out)
    else:
        out.copy_(runs[0] if len(runs) == 1 else torch.cat(list(runs), out=_empty(len(out), out, runs[0].dtype)))


def copy(ring: PinnedRing, task: Task, buffers: Sequence[torch.Tensor]) -> None:
    """`buffers` are the flat source, target and share."""
    program = Copying(task)
    input_bytes, output_bytes, *_ = program.sizes
    # The target may have been made in inference mode, outside which it cannot be written.
    with ring.stream.as_current(), torch.inference_mode():
        memory = _empty(input_bytes + output_bytes, buffers[0], torch.uint8)
        ring.upload(program.write_input, buffer_of(memory).part(0, input_bytes))
        for buffer, kind, start, edges in program.strips:
            runs, counts = buffers[buffer].tensor_split(edges)[1::2], list(map(operator.sub, edges[1::2], edges[::2]))
            strip = memory.narrow(0, start, sum(counts) * DTYPES[kind].itemsize).view(DTYPES[kind])
            if not program.goes_to_device:
                join(runs, strip)
                continue
            if strip.dtype != runs[0].dtype:
                strip = _empty(len(strip), strip, runs[0].dtype).copy_(strip)
            torch.split_with_sizes_copy(strip, counts, out=runs)
    program.finish(ring.download(buffer_of(memory).part(input_bytes, output_bytes)))
