"""The kernels, built apart from Python: for Arm, and under the sanitizers."""

import platform
import shutil
from pathlib import Path

import pytest
from processes import run

from psrt import _native

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SANITIZERS = ["-O1", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


def digests(folder, level, *flags, compiler="g++", runner=()):
    sources = [ROOT / "csrc/cpu/kernels.cpp", ROOT / "tests/native/digest.cpp"]
    common = ["-std=c++17", "-O3", "-ffp-contract=off", f"-DPSRT_LEVEL={level}", f"-I{ROOT}/csrc/cpu"]
    run([compiler, *common, *flags, *sources, "-o", folder / "digest"])
    return run([*runner, folder / "digest"]).stdout.split()


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    found = digests(tmp_path_factory.mktemp("build"), "portable", *SANITIZERS)
    assert len(set(found)) == len(found) > 5
    return found


@pytest.mark.long
@pytest.mark.skipif("avx2" not in _native.simd_levels(), reason="needs AVX2")
def test_avx2_is_clean_under_the_sanitizers_and_gives_the_portable_bits(portable, tmp_path):
    assert digests(tmp_path, "avx2", "-mavx2", "-mf16c", "-mfma", *SANITIZERS) == portable


@pytest.mark.long
@pytest.mark.skipif(
    platform.machine() != "x86_64" or not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_arm_gives_the_same_bits(portable, tmp_path):
    assert (
        digests(tmp_path, "portable", "-static", compiler="aarch64-linux-gnu-g++", runner=["qemu-aarch64"]) == portable
    )
