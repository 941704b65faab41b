"""Whether a job may use psrt's kernels. Each rank checks its own, and a fault on one turns them off on all."""

import zlib
from collections.abc import Iterable

from psrt.compression.layout import layout_of
from psrt.cuda import self_check
from psrt.cuda.device import NoKernels
from psrt.cuda.pipeline import Pipeline
from psrt.log import logger
from psrt.torch._runtime.store import SchedulerStore
from psrt.worker.engine import Engine

Codecs = frozenset[tuple[str, str]]  # each a spec and a dtype


def say_once(engine: Engine, line: str) -> None:
    """For the whole job, whichever ranks have reason to."""
    if not engine.has_scheduler or SchedulerStore(engine, "said").add(str(zlib.crc32(line.encode())), 1) == 1:
        logger.warning("%s", line)


class KernelStatus:
    """Kernels and the CPU make the same bytes, so a rank may change over in any step, whatever the others use."""

    def __init__(self, engine: Engine, pipeline: Pipeline) -> None:
        self._engine, self._pipeline = engine, pipeline
        self._is_loaded = self._is_off = self._awaits_others = False
        self._checked: set[tuple[str, str]] = set()

    def allows(self, codecs: Codecs) -> bool:
        """Checks those that are new. Exact tensors beside them go through the kernels too."""
        if not (self._is_off or codecs <= self._checked):
            self._check(sorted((codecs | {("none", dtype) for _, dtype in codecs}) - self._checked))
        return self._is_loaded and not self._is_off

    def _check(self, codecs: Iterable[tuple[str, str]]) -> None:
        for spec, dtype in codecs:
            layout = layout_of("float32", (2, 2), "mean", spec)
            if missing := layout.missing_kernel:
                say_once(self._engine, f"{missing} has no GPU kernel, so the CPUs encode it")
            elif layout.has_kernels and not self._is_off:
                self._try(spec, dtype)
            self._checked.add((spec, dtype))

    def _try(self, spec: str, dtype: str) -> None:
        try:
            if not self._is_loaded:
                self._pipeline.call(lambda _: self._pipeline.device.load_kernels())
            fault = self._pipeline.call(lambda ring: self_check.fault_of(ring, spec, dtype))
        except NoKernels as reason:
            self._is_off = True
            return say_once(self._engine, f"the CPUs do the codecs' work, since {reason}")
        except Exception as error:  # CuPy has many ways to say that it cannot work here
            fault = f"CuPy cannot load psrt's kernels ({self_check.described(error)})"
        self._is_loaded, self._is_off, self._awaits_others = True, bool(fault), True
        if not fault and spec != "none" and self._engine.rank == 0:
            logger.warning("%s runs on the GPU, whose kernels agree with the CPU on a sample of %s", spec, dtype)
        if fault and self._count_faults(1) <= 1:
            logger.warning("on rank %d %s, so on all ranks the CPUs do the codecs' work", self._engine.rank, fault)

    def _count_faults(self, own: int) -> int:
        return SchedulerStore(self._engine, "kernels").add("faults", own) if self._engine.has_scheduler else own

    def follow_others(self) -> None:
        """After an exchange. A rank reports a fault before it sends, so by now all have."""
        if self._awaits_others:
            self._awaits_others = False
            self._is_off |= bool(self._count_faults(0))
