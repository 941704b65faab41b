"""Residuals and momenta on the device. A rank holds only its own share of each."""

from collections.abc import Callable
from typing import NamedTuple

from psrt import _native
from psrt.compression.arrays import Floats, bytes_of
from psrt.compression.codec import MOMENTUM, RESIDUAL
from psrt.compression.state import RoundState, Snapshot
from psrt.cuda.channel import Channel
from psrt.cuda.device import Buffer
from psrt.cuda.jobs import State

Fetch = Callable[[Buffer], memoryview]  # any thread may call it


class DeviceCopy(NamedTuple):
    buffer: Buffer
    elements: slice
    fetch: Fetch

    def copy_into(self, array: Floats) -> None:
        _native.copy(self.fetch(self.buffer), bytes_of(array[self.elements]))


def _copy_of(snapshot: Snapshot, slot: str, elements: slice) -> Buffer | None:
    copy = snapshot.away.get(slot)
    return copy.buffer if isinstance(copy, DeviceCopy) and copy.elements == elements else None


def on_device(channel: Channel, state: RoundState, elements: slice, length: int) -> State:
    """State of another length was another tensor's, under the same name."""

    def kept(slot: str) -> Buffer | None:
        if len(state.kept.on_host.get(slot, ())) != length:
            return None
        return (
            _copy_of(state.kept, slot, elements) or channel.upload([[bytes_of(state.kept.arrays[slot][elements])]])[0]
        )

    def candidate(slot: str) -> Buffer | None:
        if slot not in state.candidate.on_host:
            return None
        spare = _copy_of(state.candidate, slot, elements)
        state.candidate.away.pop(slot, None)
        return spare or channel.stream.allocate(4 * (elements.stop - elements.start))

    return State(kept(RESIDUAL), candidate(RESIDUAL), kept(MOMENTUM), candidate(MOMENTUM))


def record(state: RoundState, written: State, elements: slice, fetch: Fetch) -> None:
    """Once the kernel has ended."""
    for slot, buffer in ((RESIDUAL, written.next_residual), (MOMENTUM, written.next_momentum)):
        if buffer:
            state.candidate.away[slot] = DeviceCopy(buffer, elements, fetch)
