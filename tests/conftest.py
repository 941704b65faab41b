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


# Each file runs on one worker, so one of these that started late would end the run alone.
LONGEST_FILES = [
    "combinations",
    "gpu_pipeline",
    "torch",
    "paces",
    "exec",
    "native_core",
    "install",
    "foreign_launchers",
]
LONGEST_FILES += ["elastic", "manual", "training", "sharded", "outages", "examples", "native_builds", "observing"]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
