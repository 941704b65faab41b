"""Times a rank's GPU as the runtime would use it: in seconds for a byte, or 0 for what does not apply."""

import math

import torch

from psrt.compression.layout import layout_of
from psrt.cuda import timing
from psrt.cuda.device import buffer_of
from psrt.cuda.machine import Machine, Shares
from psrt.protocol.messages import TensorSpec
from psrt.torch._c10d.shares import neighbours_of
from psrt.torch._replica.table import Table
from psrt.torch._runtime import residents

CODEC_SAMPLE = 4096, 1024
_COPY_SAMPLE = 4096, 1024
_REPEATS = 3


class GpuProbes:
    def __init__(self, table: Table, machine: Machine | None, place: torch.device) -> None:
        engine, self._place = table.engine, place
        self._accelerator, self._machine = residents.accelerator_for(engine, place), machine
        # Without collectives, each of a machine's ranks sends its whole gradient to the host.
        self._copies = 1 if self._machine else len(neighbours_of(table.group, engine.rank))

    def _sample(self, shape: tuple[int, int]) -> torch.Tensor:
        """From a generator of its own, or measuring would change the training's random numbers."""
        sample = torch.randn(math.prod(shape), generator=torch.Generator(), dtype=torch.float32, device="cpu")
        return sample.to(self._place)

    def codec(self, spec: str) -> tuple[float, float]:
        """To encode and to decode."""
        layout, accelerator = layout_of("float32", CODEC_SAMPLE, "mean", spec), self._accelerator
        if accelerator is None or self._copies > 1 or not layout.lossy or layout.missing_kernel:
            return 0.0, 0.0
        sample = self._sample(CODEC_SAMPLE)
        accelerator.device.mark().synchronize()
        if accelerator.kernels.allows(frozenset([(spec, "float32")])):
            seconds = accelerator.pipeline.call(
                lambda ring: timing.codec_seconds(ring, layout, buffer_of(sample), _REPEATS)
            )
            return seconds[0] / sample.nbytes, seconds[1] / sample.nbytes
        if not layout.only_casts:
            return 0.0, 0.0
        cast = timing.seconds_of(sample.half, lambda: accelerator.device.mark().synchronize(), _REPEATS)
        return cast / sample.nbytes, cast / sample.nbytes

    def host(self) -> float:
        """Of a share, either way. All of a machine's ranks call it at once, since they may share a bus."""
        if self._accelerator is None:
            return 0.0
        nbytes = 4 * math.prod(_COPY_SAMPLE)
        return (
            self._copies
            * self._accelerator.pipeline.call(lambda ring: timing.host_seconds(ring, nbytes))
            / (2 * nbytes)
        )

    def inside(self) -> float:
        """That a rank sends to the machine's others. This is a collective."""
        if (machine := self._machine) is None or (accelerator := self._accelerator) is None:
            return 0.0
        sample = self._sample(_COPY_SAMPLE)
        shares = Shares([TensorSpec("sample", "float32", _COPY_SAMPLE, "mean")], machine.position, machine.members)
        cut = shares.cut(sample)
        seconds = timing.seconds_of(
            lambda: machine.gather(shares, cut, machine.reduce(shares, cut)[0]),
            lambda: accelerator.device.mark().synchronize(),
            _REPEATS,
        )
        return seconds / (2 * sample.nbytes * (machine.members - 1) / machine.members)
