"""How long the kernels take on a device."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from psrt.compression.layout import Layout
from psrt.cuda import jobs
from psrt.cuda.channel import Channel
from psrt.cuda.device import Buffer, Device
from psrt.cuda.jobs import Job


def seconds_of(queue: Callable[[], object], finish: Callable[[], object], repeats: int) -> float:
    """For one of `repeats` runs back to back, after one to warm up."""
    queue()
    finish()
    started = time.perf_counter()
    for _ in range(repeats):
        queue()
    finish()
    return (time.perf_counter() - started) / repeats


def codec_seconds(device: Device, layout: Layout, values: Buffer, repeats: int = 10) -> tuple[float, float, int]:
    """To encode fp32 values without feedback, and to decode that payload; and the payload's bytes."""
    ready = device.mark()

    def measure() -> tuple[float, float, int]:
        channel = Channel(device, 2, 1 << 20)
        channel.stream.wait(ready)
        return _measure(channel, layout, values, repeats)

    with ThreadPoolExecutor(1) as thread:  # using a stream changes a thread's current GPU
        return thread.submit(measure).result()


def _measure(channel: Channel, layout: Layout, values: Buffer, repeats: int) -> tuple[float, float, int]:
    stream, format = channel.stream, layout.up.format
    assert format is not None

    def timed(launched: jobs.Launched) -> float:
        return seconds_of(lambda: launched.queue(stream), lambda: stream.record().synchronize(), repeats)

    job, encoding = Job("encode", format, "float32", values, stream.allocate(layout.up.total_bytes)), 0.0
    if layout.codec.per_rank:
        job = job._replace(ranges=(ranges := stream.allocate(4 * -(-layout.length // format.block))))
        encoding += timed(jobs.launch(channel, [job._replace(verb="ranges", payload=ranges)]))
    encoding += timed(launched := jobs.launch(channel, [job]))
    if jobs.leaves_gaps(format):
        payload, (edges,) = jobs.close_gaps(channel, [(job, launched.read(channel)[0])])
        job = job._replace(payload=payload, offsets=channel.upload([[edges.data.cast("B")]])[0])
    decoder = job._replace(verb="decode", values=stream.allocate(values.nbytes))
    return encoding, timed(jobs.launch(channel, [decoder])), job.payload.nbytes
