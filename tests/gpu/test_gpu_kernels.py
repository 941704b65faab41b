"""The CUDA kernels without a GPU: compiled by NVRTC, and run on the CPU under a shim."""

import re
import sys
from pathlib import Path

import numpy as np
import parity
import pytest
import simulated
from processes import run

from psrt import _native
from psrt._native import Job, JobList, Kind, Verb
from psrt.compression.layout import Layout, Run
from psrt.cuda import self_check, source, steps
from psrt.cuda.ring import PinnedRing


@pytest.fixture
def device(shim_library):
    return simulated.SimulatedGpu(shim_library)


@pytest.mark.slow
@pytest.mark.parametrize(
    "architecture", [*(pytest.param(older, marks=pytest.mark.long) for older in ("75", "80")), "90"]
)
def test_every_kernel_compiles_under_nvrtc(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    image = source.compiled(architecture)
    assert {name.decode() for name in re.findall(rb"\.text\.((?:en|de|mo)\w+)", image)} == set(_native.KERNELS)
    monkeypatch.setattr(source, "translated", lambda *_: b"compiled again")
    assert source.compiled(architecture) == image
    (cached,) = tmp_path.iterdir()
    cached.write_bytes(cached.read_bytes()[:-1])
    assert source.compiled(architecture) == b"compiled again"


@pytest.mark.slow
def test_the_compiled_maths_keeps_denormals_and_fuses_no_multiply_add():
    ptx = source.translated(source.kernel_source(), "compute_80").decode()
    operations = set(re.findall(r"\b[a-z0-9.]+\.f32\b", ptx))
    assert {"add.rn.f32", "mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"} <= operations
    assert not [name for name in operations if re.search(r"ftz|fma|mad|approx|^(add|sub|mul)\.f32", name)]


@pytest.mark.parametrize("spec", parity.SPECS)
def test_payloads_state_and_results_are_the_cpus_bits(spec, device):
    parity.compare(device, spec, 24)


@pytest.mark.long
def test_the_kernels_are_clean_under_the_sanitizers(tmp_path):
    preloaded = [run(["g++", f"-print-file-name={name}"]).stdout.strip() for name in ("libasan.so", "libstdc++.so")]
    library = simulated.build(tmp_path, simulated.SANITIZED)
    command = [sys.executable, Path(parity.__file__), "--library", library, "--cases", "60"]
    done = run(command, LD_PRELOAD=" ".join(preloaded), ASAN_OPTIONS="detect_leaks=0")
    assert "cases agree" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    "barrier", ["post(x);\n      __syncthreads();", "posted_by(threadIdx.x ^ span);\n      __syncthreads();"]
)
def test_the_shim_notices_a_missing_barrier(barrier, tmp_path):
    broken = source.kernel_source().replace(barrier, barrier.removesuffix("__syncthreads();"))
    with pytest.raises(AssertionError, match="rotate"):
        parity.compare(simulated.SimulatedGpu(simulated.build(tmp_path, source=broken)), "rotate:bits=4,block=4096", 24)


def test_the_self_check_passes_every_codec_and_notices_any_kernel_that_does_nothing(device, monkeypatch):
    def faults(samples):
        return filter(None, (self_check.fault_of(PinnedRing(device, 2, 1 << 16), *sample) for sample in samples))

    assert not list(faults([*self_check.ONE_OF_EACH_KIND, *((spec, "float32") for spec in parity.SPECS)]))
    launch = simulated.SimulatedStream.launch
    for idle in _native.KERNELS:
        monkeypatch.setattr(
            simulated.SimulatedStream,
            "launch",
            lambda s, name, *rest, idle=idle: name == idle or launch(s, name, *rest),
        )
        assert any(faults(self_check.ONE_OF_EACH_KIND[::3])), idle


def test_many_tensors_take_one_launch_for_each_family(device):
    ring, specs = PinnedRing(device, 2, 1 << 16), ["rotate", "rotate:bits=1,block=32", "topk", "randomk"] * 10
    cases = [parity.Case(ring, spec, (33,), "gaussian", "float32", n) for n, spec in enumerate(specs)]
    launched = parity.Launched(ring, [case.encoder() for case in cases])
    assert device.counts["launches"] == 2
    for number, case in enumerate(cases):
        case.check_encoded(launched, number)


def test_a_place_outside_its_block_is_reported_and_not_written(device):
    ring, layout = PinnedRing(device, 2, 1 << 16), Layout("float32", (100,), "mean", "topk")
    payload = np.empty(layout.up.total_bytes, np.uint8)
    layout.encode(Run("x", 0, 0, 1), [np.ones(100, np.float32).data.cast("B")], 0, payload.data)
    payload[-2:] = 100, 0
    out = ring.stream.allocate(400)
    job = Job(Verb.decode, layout.up.format, Kind.float32, out.address, 100, payload.data)
    assert parity.Launched(ring, [job]).flags(0) == _native.CORRUPT_FLAG


@pytest.mark.parametrize("payload", [b"", b"\x01\0\0\0", b"\xff" * 700, bytes(5)])
def test_a_bad_header_never_reaches_a_kernel(payload):
    format = Layout("float32", (100,), "mean", "threshold").down.format
    with pytest.raises(ValueError, match="the payload is"):
        JobList([Job(Verb.decode, format, Kind.float32, 0, 100, memoryview(payload))])


def test_a_header_that_changes_after_its_check_never_reaches_a_kernel(device):
    ring, layout = PinnedRing(device, 2, 3), Layout("float32", (100,), "mean", "threshold")
    values, room = np.arange(100, dtype=np.float32).data.cast("B"), np.empty(layout.up.total_bytes, np.uint8)
    length, out = layout.encode(Run("x", 0, 0, 1), [values], 0, room.data), ring.stream.allocate(400)
    program = JobList([Job(Verb.decode, layout.up.format, Kind.float32, out.address, 100, room.data[:length])])
    room[:4] = 0xFF  # as a server could, in shared memory
    assert program.flags(steps.output_of(ring, program), 0) == 0
    assert ring.download(out) == values


def test_a_small_ring_of_pinned_buffers_carries_any_amount(device):
    ring, random = PinnedRing(device, 2, 100), np.random.default_rng(0)
    arrays = [random.standard_normal(length, np.float32).data.cast("B") for length in (1, 0, 63, 25, 0, 276)]
    outs = [ring.stream.allocate(len(array)) for array in arrays]
    pairs = zip(outs, arrays, strict=True)
    parity.Launched(
        ring, [Job(Verb.decode, parity.FLOAT32, Kind.float32, out.address, len(x) // 4, x) for out, x in pairs]
    )
    assert [ring.download(out) for out in outs] == arrays
    assert device.counts["bytes pinned"] == 200
