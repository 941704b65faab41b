"""The order of work at the device seam, in a job of one. Each wait is also taken away, to show that it is missed."""

import numpy as np
import parity
import pytest
import simulated
import torch

from psrt import config
from psrt.cuda import pipeline, ring
from psrt.errors import PsrtError
from psrt.protocol.messages import TensorSpec
from psrt.worker.engine import Engine
from psrt.worker.operation import Operation

VALUES = np.arange(10_000, dtype=np.float32)


class Job:
    def __init__(self, library):
        self.device, self.engine = simulated.SimulatedGpu(library), Engine(config.for_worker())
        self.pipeline = pipeline.Pipeline(self.device, lambda: self.engine.core)

    def mean_of_a_late_gradient(self, spec="none", meanwhile=lambda: None, has_kernels=True):
        source, target = np.zeros((2, len(VALUES)), np.float32)
        self.device.current.queue.append(lambda: np.copyto(source, VALUES))
        tensors = map(torch.from_numpy, (source, target))
        resident = pipeline.DeviceTensor(self.pipeline.queues, *tensors, self.device.mark(), has_kernels)
        operation = Operation(TensorSpec("x", "float32", VALUES.shape, "mean", spec), None, None, resident=resident)
        self.engine.submit([operation])
        meanwhile()
        assert operation.wait(60)
        return target


@pytest.fixture
def job(shim_library, monkeypatch):
    monkeypatch.setattr(pipeline, "SLOT_BYTES", 1000)
    yield (job := Job(shim_library))
    job.pipeline.close(failed=False)


@pytest.mark.parametrize(("spec", "has_kernels"), [("none", True), ("none:device=cpu", True), ("none", False)])
def test_the_gradients_stream_is_awaited(job, spec, has_kernels, monkeypatch):
    assert np.array_equal(job.mean_of_a_late_gradient(spec, has_kernels=has_kernels), VALUES)
    wait = simulated.SimulatedStream.wait
    monkeypatch.setattr(
        simulated.SimulatedStream, "wait", lambda self, event: event.stream is job.device.current or wait(self, event)
    )
    assert not job.mean_of_a_late_gradient(spec, has_kernels=has_kernels).any()


def test_a_job_of_one_finishes_its_work_before_it_ends(job):
    def shut_down():
        job.engine.close()
        job.pipeline.close(failed=False)

    assert np.array_equal(job.mean_of_a_late_gradient(meanwhile=shut_down), VALUES)


def test_a_pinned_buffer_is_reused_only_after_its_copy(shim_library, monkeypatch):
    def round_trip():
        pinned = ring.PinnedRing(simulated.SimulatedGpu(shim_library), 2, 1000)
        buffer = parity.uploaded(pinned, VALUES.data.cast("B"))
        pinned.stream.record().synchronize()
        return buffer.owner.array.view(np.float32).copy()

    assert np.array_equal(round_trip(), VALUES)
    monkeypatch.setattr(ring._Slot, "settle", lambda self: None)
    assert not np.array_equal(round_trip(), VALUES)


def test_an_error_on_the_device_is_raised_with_its_cause_and_stays(job, monkeypatch):
    def exhausted(*_):
        raise MemoryError("out of memory")

    monkeypatch.setattr(simulated.SimulatedStream, "allocate", exhausted)
    for _ in range(2):
        with pytest.raises(PsrtError, match=r"work on the GPU failed: .*out of memory"):
            job.mean_of_a_late_gradient()
