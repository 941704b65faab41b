"""The DDP communication hook. It sends each parameter's gradient under its own name; buckets stay local."""

import contextlib

import torch
import torch.distributed as dist

from psrt.torch._buffers import bytes_of, on_host, write_back
from psrt.torch._gradients import Gradients
from psrt.torch._handle import Handle


def psrt_hook(gradients: Gradients, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    group, buffer, parameters = gradients.group, bucket.buffer(), bucket.parameters()
    if buffer.is_sparse:
        mean = group.sum_sparse(gradients.name_of(parameters[0]), buffer) / len(group.members)
        handle = Handle(group.engine, [], lambda: mean)
    else:
        host = on_host(buffer)
        memory, operations = bytes_of(host), []
        for parameter, values in zip(parameters, bucket.gradients(), strict=True):
            start = (values.storage_offset() - buffer.storage_offset()) * buffer.element_size()
            operations.append(gradients.operation(parameter, values, memory[start : start + values.nbytes]))
        handle = Handle(group.engine, operations, lambda: write_back(host, buffer))
    if bucket.is_last():
        # Runs just before DDP's own wait, which would hide the error's type and ignore Ctrl-C.
        with contextlib.suppress(RuntimeError):  # a rank that has joined calls the hook outside backward
            torch.autograd.Variable._execution_engine.queue_callback(gradients.end_step)
    return handle.future(inline=buffer.is_cpu)
