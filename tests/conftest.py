import os

import pytest
from hypothesis import HealthCheck, settings

from psrt import _native

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith(("DMLC_", "BYTEPS_", "PSRT_", "PS_"))]:
    del os.environ[name]


@pytest.fixture(params=_native.simd_levels())
def simd_level(request):
    best = _native.simd_level()
    _native.use_simd_level(request.param)
    yield request.param
    _native.use_simd_level(best)


@pytest.fixture(scope="session")
def shim_library(tmp_path_factory):
    """The CUDA kernels, built for the CPU."""
    import simulated

    return simulated.build(tmp_path_factory.mktemp("shim"))
