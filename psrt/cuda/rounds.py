"""The GPU pipeline: batches of rounds, on three streams that overlap with each other and with backward.

"encode" waits for the gradients, and runs the collectives and encoders. "out" brings payloads to the host, and "in"
takes results to the device and decodes them. Work passes to the engine only once the host has seen it end, so whatever
a stream does with a result later needs no further wait, and memory is held until no stream can touch it.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from psrt import _native
from psrt._native import Format
from psrt.compression.arrays import Floats, bytes_of
from psrt.compression.layout import Layout
from psrt.compression.summable import Thc
from psrt.cuda import jobs, steps
from psrt.cuda.channel import Channel
from psrt.cuda.device import Buffer, Collectives, Device
from psrt.cuda.jobs import DENSE, TILE, Job
from psrt.cuda.lane import Lane
from psrt.cuda.shares import DeviceTransfer, Share
from psrt.errors import PsrtError
from psrt.log import logger
from psrt.protocol.messages import Slot
from psrt.worker.operation import Operation
from psrt.worker.resident import Seat, Then, devices_in
from psrt.worker.transfer import Transfer

PINNED_SLOTS, SLOT_BYTES = 4, 4 << 20  # for each direction
_TABLE_SLOTS, _TABLE_BYTES = 32, 128 << 10  # for the encoders' arguments
BATCH_ELEMENTS = 32 << 20  # bounds the scratch memory of DDP's first step, whose one bucket is the whole model
_CLOSING_SECONDS = 2.0
_VERDICT_SECONDS = 3.0  # a collective fails when a peer dies: time for the scheduler to say who
SHARED_GPU = "ranks of this machine share a GPU, which NCCL refuses, so their tensors meet on the host"

T = TypeVar("T")


def missing_kernel(layout: Layout) -> str | None:
    """What keeps a tensor's codec on the CPU."""
    codec = layout.codec
    if codec.values["clip"]:
        return "clipping"
    if codec.per_rank and (codec.stateful or not isinstance(codec, Thc)):
        return "thc with momentum or gamma" if isinstance(codec, Thc) else codec.name
    for direction, owner in ((layout.up, codec), (layout.down, codec.downlink)):
        if not jobs.has_kernel(direction.format):
            return owner.name
    return f"a block of over {TILE} elements" if layout.chunk_length > TILE else None


def _batches(items: Sequence[tuple[Share, T]]) -> Iterator[tuple[list[Share], list[T]]]:
    shares: list[Share] = []
    thens: list[T] = []
    length = 0
    for share, then in items:
        if shares and length + share.layout.length > BATCH_ELEMENTS:
            yield shares, thens
            shares, thens, length = [], [], 0
        shares.append(share)
        thens.append(then)
        length += share.layout.length
    if shares:
        yield shares, thens


class Rounds:
    """psrt.worker.resident.DeviceRounds has the contract."""

    fail_job: Callable[[PsrtError], None]

    def __init__(self, device: Device, call_soon: Callable[[Then], None], connect: Callable[[], Collectives]) -> None:
        self.device, self.identity = device, device.identity
        self._call_soon, self._connect = call_soon, connect
        self._said: set[str] = set()
        self._failure: PsrtError | None = None
        self._closed = threading.Event()
        self._collectives: Collectives | None = None
        self._encoding = Lane("encode", Channel(device, _TABLE_SLOTS, _TABLE_BYTES), self._fail)
        self._out = Lane("out", Channel(device, PINNED_SLOTS, SLOT_BYTES), self._fail)
        self._in = Lane("in", Channel(device, PINNED_SLOTS, SLOT_BYTES), self._fail)
        self._state_channel, self._fetching = Channel(device, 2, 1 << 20), threading.Lock()
        self._alone: list[tuple[Share, Callable[[Transfer], None]]] = []
        self._together: list[tuple[Share, Callable[[Transfer], None]]] = []
        self._gathers: list[tuple[Share, Then]] = []
        self._results: list[tuple[DeviceTransfer, Then]] = []

    def keeps(self, operation: Operation) -> bool:
        if self._failure:
            raise type(self._failure)(str(self._failure))
        layout = operation.layout
        if layout.codec.values["device"] == "cpu":
            return False
        if missing := missing_kernel(layout):
            self._say(f"{missing} has no GPU kernel, so its tensors are copied whole to the host and encoded there")
            return False
        # Such a codec's warm-up is rare enough, and so is a residual that an earlier codec left to it.
        return not layout.codec.per_rank or (layout.lossy and not operation.state)

    def shares_work(self, slots: Sequence[Slot]) -> bool:
        devices = devices_in(slots)
        if len(set(devices)) < len(devices):
            self._say(SHARED_GPU)
        return len(set(devices)) == len(slots)

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            logger.warning("%s", text)

    def send(self, operation: Operation, seat: Seat, then: Callable[[Transfer], None]) -> None:
        share = Share(operation, seat)
        in_place = share.tensor.source.address == share.tensor.target.address
        if seat.members == 1 and in_place and not (seat.leaves_machine or operation.checks_finite):
            then(DeviceTransfer.of(share))  # the mean of one rank
        else:
            (self._together if seat.members > 1 else self._alone).append((share, then))

    def receive(self, transfer: Transfer, then: Then) -> None:
        assert isinstance(transfer, DeviceTransfer)
        if transfer.results and transfer.whole:
            self._results.append((transfer, then))
        else:
            then()

    def gather(self, operation: Operation, seat: Seat, then: Then) -> None:
        self._gathers.append((Share(operation, seat), then))

    def flush(self) -> None:
        for batch in _batches(self._gathers):
            self._encoding.put(functools.partial(self._gather, *batch))
        # Without collectives to keep in step, an early bucket need not wait for a later one's gradients.
        buckets = [list(items) for _, items in itertools.groupby(self._alone, lambda item: id(item[0].tensor.ready))]
        for items in (self._together, *buckets):
            for sending in _batches(items):
                self._encoding.put(functools.partial(self._encode, *sending))
        if self._results:
            self._in.put(functools.partial(self._decode, self._results))
        self._alone, self._together, self._gathers, self._results = [], [], [], []

    def _connected(self) -> Collectives:
        self._collectives = self._collectives or self._connect()
        return self._collectives

    def _encode(self, shares: list[Share], thens: list[Callable[[Transfer], None]], channel: Channel) -> None:
        encoded = steps.encode(channel, self._connected() if shares[0].seat.members > 1 else None, shares)
        done = channel.stream.record()

        def download(channel: Channel) -> None:
            channel.stream.wait(done)
            transfers = steps.download(channel, encoded, self._fetch)
            self._report([functools.partial(then, transfer) for then, transfer in zip(thens, transfers, strict=True)])

        self._out.put(download)

    def _decode(self, results: list[tuple[DeviceTransfer, Then]], channel: Channel) -> None:
        steps.decode(channel, [transfer for transfer, _ in results])
        self._report([then for _, then in results])

    def _gather(self, shares: list[Share], thens: list[Then], channel: Channel) -> None:
        steps.all_gather(channel, self._connected(), shares)
        done = channel.stream.record()

        def finish(_: Channel, held: object = shares) -> None:
            done.synchronize()
            self._report(thens)

        self._out.put(finish)

    def _read(
        self, share: Share, verb: str, format: Format | None, nbytes: int, then: Callable[[memoryview], None]
    ) -> None:
        """Brings a payload of the whole source to the host."""

        def task(channel: Channel) -> None:
            tensor, payload = share.tensor, channel.stream.allocate(nbytes)
            channel.stream.wait(tensor.ready)
            jobs.launch(channel, [share.job(channel, 0, verb, format, tensor.dtype, tensor.source, payload)])
            self._report([functools.partial(then, channel.download(payload))])

        self._out.put(task)

    def find_ranges(self, operation: Operation, out: Floats, then: Then) -> None:
        def found(ranges: memoryview) -> None:
            _native.copy(ranges, bytes_of(out))
            then()

        self._read(Share(operation), "ranges", operation.layout.up.format, out.nbytes, found)

    def move_to_host(self, operation: Operation, then: Then) -> None:
        share, format = Share(operation), DENSE[operation.tensor.dtype]
        tensor = share.tensor

        def move_back(values: memoryview, done: Callable[[bool], None], channel: Channel) -> None:
            (payload,) = channel.upload([[values]])
            job = Job("decode", format, tensor.dtype, tensor.target, payload, factor=tensor.factor)
            (reports,) = jobs.launch(channel, [job]).read(channel)
            self._report([functools.partial(done, not (operation.checks_finite and jobs.flags(reports)))])

        def moved(values: memoryview) -> None:
            operation.source = operation.target = values
            operation.resident = None
            operation.epilogue = lambda done: self._in.put(functools.partial(move_back, values, done))
            then()

        self._read(share, "encode", format, operation.layout.dense_bytes, moved)

    def _fetch(self, buffer: Buffer) -> memoryview:
        """On a thread of its own, since using a stream changes a thread's current GPU."""
        with self._fetching, ThreadPoolExecutor(1, "psrt-gpu-state") as thread:
            return thread.submit(self._state_channel.download, buffer).result()

    def _report(self, thens: Sequence[Then]) -> None:
        def run() -> None:
            for then in () if self._closed.is_set() else thens:
                then()

        with contextlib.suppress(PsrtError):  # the job has failed, and whoever waits has been told
            self._call_soon(run)

    def _fail(self, error: Exception) -> None:
        if self._collectives and self._closed.wait(_VERDICT_SECONDS):
            return
        self._failure = error if isinstance(error, PsrtError) else PsrtError(f"work on the GPU failed: {error!r}")
        self._report([functools.partial(self.fail_job, self._failure)])

    def close(self, failed: bool) -> None:
        if self._closed.is_set():
            return
        self._closed.set()
        for lane in (self._encoding, self._out, self._in):
            lane.close(0 if failed else _CLOSING_SECONDS)
        if self._collectives:
            # It may wait for a peer that has died.
            closer = threading.Thread(target=self._collectives.close, args=[failed], daemon=True)
            closer.start()
            closer.join(_CLOSING_SECONDS)
