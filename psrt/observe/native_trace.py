"""Turns what native threads have timed into a trace's events."""

from collections.abc import Iterable

from psrt.observe.recorder import Recorder
from psrt.protocol import wire

# Stage, start, end, peer, push, bytes, and the name, packed spec, round and chunk of a tensor.
TraceEvent = tuple[str, float, float, int, int, int, str, bytes, int, int]


def record_all(recorder: Recorder, events: Iterable[TraceEvent]) -> None:
    for stage, start, end, peer, push, size, tensor, identity, round, chunk in events:
        if stage == "receive":
            recorder.record(stage, start, end, rank=peer, push=push, bytes=size)
        elif stage == "fold":
            recorder.record(stage, start, end, tensor=tensor, round=round, chunk=chunk)
        elif stage == "encode":
            recorder.record(stage, start, end, server=peer, push=push, bytes=size)
        elif stage == "decode":
            recorder.record(stage, start, end, server=peer, tensor=tensor, round=round, chunk=chunk, bytes=size)
        elif stage == "round":
            codec = wire.unpack_tensor(identity).codec
            recorder.record(stage, start, end, tensor=tensor, round=round, codec=codec, bytes=size)
        else:
            recorder.record(stage, start, end)
