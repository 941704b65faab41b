"""The order of work at the device seam, in a job of one. Each wait is also taken away, to show that it is missed."""

import numpy as np
import parity
import pytest
import simulated
import torch
from simulation import Simulation

from psrt import _native, config
from psrt.cuda import pipeline, ring, steps
from psrt.errors import PsrtError
from psrt.protocol.messages import TensorSpec
from psrt.torch._runtime.buffers import bytes_of
from psrt.worker.core import Core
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


class InlineDevice(Core):
    """A worker's core in the simulator, which runs its device's tasks at once."""

    def _start(self, task):
        if task.kind is _native.TaskKind.encode:
            steps.encode(self.ring, task, None)
        else:
            program = _native.Decoding(task)
            program.finish(steps.output_of(self.ring, program))
        self.task_done(task)


def test_a_device_decodes_a_result_of_which_only_some_chunks_are_a_pairs(shim_library):
    device, queues = simulated.SimulatedGpu(shim_library), _native.TaskQueues([])
    device.load_kernels()
    tensor = TensorSpec("x", "float32", (157, 131), "mean", "rotate")

    def chunks(sizes, on_device=False, fatal_move=None):
        job = Simulation(sizes, [0.5, 0.5], lambda rank: (1, 1), seed=1, min_workers=1)
        values = torch.randn(3, 157 * 131, generator=torch.manual_seed(0))
        operations = [Operation(tensor, bytes_of(own), bytes_of(own)) for own in values[: sum(sizes)]]
        if on_device:
            survivor = job.workers[0]
            survivor.core = InlineDevice(survivor.native, survivor.meter)
            survivor.core.ring = ring.PinnedRing(device, 2, 1 << 16)
            resident = pipeline.DeviceTensor(queues, values[0], values[0], device.mark(), True)
            operations[0] = Operation(tensor, None, None, resident=resident)
        strike = lambda: job.moves == fatal_move and job.kill(job.workers[1:])  # noqa: E731
        job.run([iter([operation, [operation]]) for operation in operations], strike)
        return job.moves, values[0].split(4096)

    (moves, both), (_, own), mixtures = chunks((1, 2)), chunks((1,)), 0
    for move in range(moves // 4, moves, 4):
        found = chunks((1, 2), True, move)[1]
        is_of_both = list(map(torch.equal, found, both))
        assert all(np.logical_xor(is_of_both, list(map(torch.equal, found, own)))), move
        mixtures += len(set(is_of_both)) == 2
    assert mixtures
