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


# Each file runs on one worker, so a long one that started late would end the run alone.
# Those that fill the cores alternate with those that mostly wait.
LONGEST_FILES = ["trainers", "combinations", "rounds", "troubles", "torch", "habits", "outages", "native_core", "paces"]
LONGEST_FILES += ["succession", "gpu_pipeline", "elastic", "install", "failover", "foreign_launchers", "faults", "exec"]
LONGEST_FILES += ["process", "network", "manual", "settings", "training", "auto", "sharded", "observing", "examples"]
LONGEST_FILES += ["native_builds"]


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))
