"""How long kernels and copies take on a device."""

import time
from collections.abc import Callable

from psrt._native import Job, JobList, Joining, Kind, Verb
from psrt.compression.layout import Layout
from psrt.cuda import steps
from psrt.cuda.device import Buffer
from psrt.cuda.ring import PinnedRing
from psrt.cuda.self_check import uploaded


def seconds_of(queue: Callable[[], object], finish: Callable[[], object], repeats: int) -> float:
    """For one of `repeats` runs back to back, after one to warm up."""
    queue()
    finish()
    started = time.perf_counter()
    for _ in range(repeats):
        queue()
    finish()
    return (time.perf_counter() - started) / repeats


def host_seconds(ring: PinnedRing, nbytes: int, repeats: int = 3) -> float:
    """For that many bytes to go to the host's pageable memory and back."""
    buffer = ring.stream.allocate(nbytes)
    return seconds_of(
        lambda: uploaded(ring, ring.download(buffer)), lambda: ring.stream.record().synchronize(), repeats
    )


def codec_seconds(ring: PinnedRing, layout: Layout, values: Buffer, repeats: int = 10) -> tuple[float, float, int]:
    """To encode fp32 values without feedback, and to decode that payload; and the payload's bytes."""
    stream, format = ring.stream, layout.up.format
    room, decoded = stream.allocate(layout.up.total_bytes), stream.allocate(values.nbytes)
    ranges = stream.allocate(4 * -(-layout.length // format.block) * layout.codec.per_rank)

    def timed(verb: Verb, array: Buffer, payload: int | memoryview) -> tuple[float, JobList, memoryview]:
        program = JobList(
            [Job(verb, format, Kind.float32, array.address, layout.length, payload, ranges=ranges.address)]
        )
        loaded = steps.load(ring, program)
        seconds = seconds_of(
            lambda: steps.launch(stream, loaded.launches), lambda: stream.record().synchronize(), repeats
        )
        return seconds, program, ring.download(loaded.output)

    finding = timed(Verb.ranges, values, ranges.address)[0] if layout.codec.per_rank else 0.0
    encoding, encoder, output = timed(Verb.encode, values, room.address)
    if format.kind != Kind.threshold:
        return finding + encoding, timed(Verb.decode, decoded, room.address)[0], room.nbytes
    joining = Joining(encoder, output)
    payload = steps.output_of(ring, joining)[: joining.span(0)[1]]
    return encoding, timed(Verb.decode, decoded, payload)[0], len(payload)
