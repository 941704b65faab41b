"""The core and its threads, built apart from Python, under the sanitizers and a fuzzer.

To fuzz for ten minutes from a new seed:  FUZZ_SECONDS=600 pytest -m slow -s -k fuzz tests/unit/test_native_core.py
A failure names the file that holds its input. The program, given that file, repeats it.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
from processes import run

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("clang++"), reason="needs Debian's clang, libclang-rt-dev and llvm"),
]
NATIVE, CSRC = Path(__file__).parents[1] / "native", Path(__file__).parents[2] / "csrc"
FUZZ_SECONDS = int(os.environ.get("FUZZ_SECONDS", 0))
COMMON = ["-std=c++17", "-O1", "-gline-tables-only", "-ffp-contract=off", "-pthread", "-fno-sanitize-recover=all"]
COMMON += ["-D_GLIBCXX_ASSERTIONS", "-DPSRT_LEVEL=portable", f"-I{CSRC}"]
# Each is one translation unit, since most of the compiler's time goes on headers.
UNITS = {
    "kernels": [CSRC / "cpu/kernels.cpp"],
    "core": [CSRC / "cpu/dispatch.cpp", *sorted(CSRC.glob("core/**/*.cpp"))],
    "io": sorted(CSRC.glob("io/*.cpp")),
}


class Build:
    def __init__(self, folder, sanitizers):
        self.folder, self.compiler = folder, ["clang++", *COMMON, f"-fsanitize={sanitizers}"]

    def compiled(self, unit):
        source, made = self.folder / f"{unit}.cpp", self.folder / f"{unit}.o"
        if not made.exists():
            source.write_text("".join(f'#include "{path}"\n' for path in UNITS.get(unit, [NATIVE / source.name])))
            # Tracing the comparisons of inner loops would take most of the fuzzer's time.
            flags = ["-fno-sanitize-coverage=trace-cmp"] if unit == "kernels" else []
            run([*self.compiler, *flags, "-c", source, "-o", made])
        return made

    def program(self, name, *units, flags=()):
        run([*self.compiler, *flags, *map(self.compiled, [name, "core", "kernels", *units]), "-o", self.folder / name])
        return self.folder / name


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    sanitizers = {"address": "address,undefined,float-cast-overflow,fuzzer-no-link", "thread": "thread"}
    return {name: Build(tmp_path_factory.mktemp(name), chosen) for name, chosen in sanitizers.items()}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_the_parts_of_the_core_act_as_their_models(builds, sanitizer):
    run([builds[sanitizer].program("units")])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_a_threaded_job_that_loses_connections_gives_the_serial_bits(builds, sanitizer):
    run([builds[sanitizer].program("threaded_job", "io")])


@pytest.mark.timeout(900 + FUZZ_SECONDS)
def test_fuzzed_frames_are_handled_or_refused(builds, tmp_path):
    program, corpus = builds["address"].program("fuzz", flags=["-fsanitize=fuzzer"]), tmp_path / "corpus"
    corpus.mkdir()
    timed = [f"-max_total_time={FUZZ_SECONDS}", "-entropic_scale_per_exec_time=1"]
    limits = ["-max_len=32768", "-timeout=30", *(timed if FUZZ_SECONDS else ["-seed=1", "-runs=5000"])]
    log = run([program, *limits, f"-artifact_prefix={tmp_path}/", "-print_coverage=1", corpus]).stderr
    print(*re.findall(r"^INFO: (?:Seed|Loaded 1 modules).*|^#\d+\s+(?:INITED|DONE).*", log, re.M), sep="\n")
    # Seeds that the cores refused at once would pass too.
    reached = " ".join(re.findall(r"^COVERED_FUNC: .*", log, re.M))
    for function in ("Recovery::answers", "Exchange::on_grant", "WorkerCore::on_order", "merge::integers"):
        assert function in reached
