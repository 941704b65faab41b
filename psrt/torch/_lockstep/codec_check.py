"""What the codecs do to the gradients. Now and then a sample of each also travels exactly, to be compared."""

import collections
import functools
import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from psrt.compression.codec import RESIDUAL
from psrt.compression.layout import layout_of
from psrt.log import logger
from psrt.protocol.messages import TensorSpec
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.shares import own_elements
from psrt.torch._runtime.kept_steps import KeptSteps
from psrt.worker.stats import SquaredNorms

_FIRST_STEP = 5
# Every 100th step, a 64th of the elements adds 0.5% to the bytes of a 1-bit codec.
_ONE_IN, _FEWEST, _MOST = 64, 64, 1 << 14
_DEVICE_READS = 4  # for a residual on a GPU, where each read waits
_GOLDEN_SECTION = 0.6180339887
# A residual that is this many times its gradient, and has grown by so much between all of so many checks.
_LARGE, _GROWTH, _CHECKS = 10.0, 1.08, 5


@functools.lru_cache(maxsize=64)
def _places(length: int, step: int) -> torch.Tensor:
    """Spread evenly over rows and columns, and the same on all ranks."""
    count = min(length, max(_FEWEST, min(length // _ONE_IN, _MOST)))
    stride = next(n for n in itertools.count(int(length * _GOLDEN_SECTION)) if math.gcd(n, length) == 1)
    return torch.from_numpy((np.arange(count) * stride + step) % length)


def _take(values: torch.Tensor, step: int) -> torch.Tensor:
    """Without waiting for their device."""
    return values.detach().view(-1)[_places(values.numel(), step).to(values.device, non_blocking=True)]


class Sample:
    def __init__(self, group: Group, tensor: TensorSpec, step: int, values: torch.Tensor) -> None:
        """`values` is the memory that holds this rank's gradient now, and will hold the result."""
        self.tensor, self.step, self._values = tensor, step, values
        exact = _take(values, step).float()
        self.exact = group.start([group.reduce(f"{tensor.name} (sample)", exact, exact, tensor.op)], exact)

    @functools.cached_property
    def result(self) -> torch.Tensor:
        """Read it once the gradient has arrived, and before anything changes that."""
        return _take(self._values, self.step)


class _Size(NamedTuple):
    unscaled: float
    over_gradient: float


class CodecCheck:
    """A tensor's kept steps decide when, since the servers refuse ranks that disagree on those."""

    def __init__(self, group: Group, prefix: str, kept_steps: KeptSteps) -> None:
        self._group, self._prefix, self._kept_steps = group, prefix, kept_steps
        self._period = group.engine.config.codec_check_steps
        self._samples: dict[str, Sample] = {}
        self._norms: dict[str, tuple[str, SquaredNorms]] = {}  # by tensor, with its codec
        self._sizes: dict[str, collections.deque[_Size]] = {}
        self._warned: set[str] = set()

    def is_due(self, steps: list[int]) -> bool:
        return bool(self._period) and any((step - _FIRST_STEP) % self._period == 0 for step in set(steps))

    def begin(self, tensor: TensorSpec, step: int, values: torch.Tensor) -> Sample | None:
        """Before the gradient leaves."""
        if not (self.is_due([step]) and values.numel() and tensor.codec != "none"):
            return None
        if not layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec).lossy:
            return None
        if earlier := self._samples.get(tensor.name):
            earlier.exact.wait()
        self._samples[tensor.name] = Sample(self._group, tensor, step, values)
        return self._samples[tensor.name]

    def end(self, scale: float, is_valid: bool) -> None:
        """Once the step's gradients have arrived."""
        samples, self._samples = list(self._samples.values()), {}
        means = [sample.exact.wait() for sample in samples]
        if not (samples and is_valid):
            return
        for sample, exact in zip(samples, means, strict=True):
            self._compare(sample, exact.cpu().numpy(), abs(scale))
        self._warn_of_growth(sample.tensor for sample in samples)
        self._publish()

    def _compare(self, sample: Sample, exact: NDArray[np.float32], scale: float) -> None:
        tensor, result = sample.tensor, sample.result.cpu().double().numpy()
        weight = math.prod(tensor.shape) / len(exact) / scale**2
        gradient, error, delivered = (weight * _squares(x) for x in (exact, result - exact, result))
        if not math.isfinite(gradient + error):  # a loss scaler skips this step
            return
        residual = self._squared_residual(tensor, sample.step)
        self._norms[tensor.name] = tensor.codec, SquaredNorms(gradient, error, delivered, residual)
        if residual and gradient:
            sizes = self._sizes.setdefault(tensor.name, collections.deque(maxlen=_CHECKS))
            sizes.append(_Size(math.sqrt(residual), math.sqrt(residual / gradient)))

    def _squared_residual(self, tensor: TensorSpec, step: int) -> float:
        """From this rank's share of it."""
        engine = self._group.engine
        snapshot = engine.states.kept(tensor.name, self._kept_steps[tensor.name])
        in_each_read = max(_FEWEST, min(math.prod(tensor.shape) // _ONE_IN, _MOST // _DEVICE_READS))
        sampled = snapshot.peek_on_device(RESIDUAL, _DEVICE_READS, in_each_read)
        if sampled is None and (residual := snapshot.on_host(RESIDUAL)) is not None:
            share = residual[own_elements(self._group, tensor, engine.rank)]
            sampled = share[_places(len(share), step).numpy()] if len(share) else None
        if sampled is None or not len(sampled):
            return 0.0
        return _squares(sampled) * math.prod(tensor.shape) / len(sampled) / snapshot.scale**2

    def _is_growing(self, name: str) -> bool:
        sizes = self._sizes.get(name, collections.deque())
        rises = (later.unscaled > _GROWTH * earlier.unscaled for earlier, later in itertools.pairwise(sizes))
        return len(sizes) == _CHECKS and sizes[-1].over_gradient > _LARGE and all(rises)

    def _warn_of_growth(self, tensors: Iterable[TensorSpec]) -> None:
        growing = [tensor for tensor in tensors if tensor.name not in self._warned and self._is_growing(tensor.name)]
        self._warned.update(tensor.name for tensor in growing)
        machine_of = self._group.engine.topology.machine_of
        if growing and machine_of[self._group.engine.rank] == machine_of[self._group.members[0]]:
            worst = max(growing, key=lambda tensor: self._sizes[tensor.name][-1].over_gradient)
            name, others = self._own_name(worst.name), len(growing) - 1
            logger.warning(
                "%s: the residual of %r keeps growing, and is %.3g times its gradient%s. %s sends too little of it, "
                "so its updates come late: use a milder setting, or a codec without error feedback, as with the "
                "rule '%s -> rotate'",
                self._prefix, name, self._sizes[worst.name][-1].over_gradient,
                f" ({others} more are growing)" * bool(others), worst.codec, name,
            )  # fmt: skip

    def _own_name(self, name: str) -> str:
        return name.removeprefix(f"{self._prefix}/")

    def _publish(self) -> None:
        growing = {self._norms[name][0]: self._own_name(name) for name in self._sizes if self._is_growing(name)}
        self._group.engine.meter.set_codec_samples(self._prefix, list(self._norms.values()), growing)

    def forget(self, names: Iterable[str]) -> None:
        """Their codecs have changed."""
        for name in names:
            self._norms.pop(name, None)
            self._sizes.pop(name, None)
            self._warned.discard(name)
        self._publish()


def _squares(values: NDArray[np.floating]) -> float:
    return float(np.einsum("i,i", values, values, dtype=np.float64))
