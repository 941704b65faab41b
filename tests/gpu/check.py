"""All that needs a GPU, which `make gpu-check` runs. It needs no network.

With --library, the same steps run on the simulated device. That tests this script, and shows nothing about a GPU.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Last, so that an installed psrt comes before the checkout's, which has no native module.
sys.path += [str(HERE.parent / "support"), str(HERE.parents[1])]

import torch  # noqa: E402
from processes import environment, script  # noqa: E402
from rig import rig_for  # noqa: E402
from verdicts import Verdicts, checks_in  # noqa: E402

from benchmarks.gpu_kernels import table  # noqa: E402

STEP_SECONDS = 300  # the steps run side by side, so the whole stays under 8 minutes


def run(command, folder, fails=False, **variables):
    """Returns the output, or raises with it."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        command, cwd=folder, env=environment(**variables), start_new_session=True, **streams
    ) as child:
        try:
            output = child.communicate(timeout=STEP_SECONDS)[0]
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            output = f"{child.communicate()[0]}\nstopped after {STEP_SECONDS} s"
    assert bool(child.returncode) == fails, output[-6000:]
    return output


def parity(folder, cases, library=None, tool=None):
    command = [sys.executable, HERE / "parity.py", "--cases", str(cases), *["--library", library] * bool(library)]
    variables = {}
    if tool:
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        assert sanitizer, "compute-sanitizer is not on the PATH"
        # torch and CuPy probe the driver with calls that may fail, and they check their own.
        command = [sanitizer, "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", *command]
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = 1  # or an overrun would stay inside torch's pool
    return "; ".join(line.strip("= ") for line in run(command, folder, **variables).splitlines()[-1 - bool(tool) :])


def job(folder, machines, local_size, **variables):
    counts = ["--workers", str(machines), "--servers", "1", "--local-size", str(local_size)]
    command = [sys.executable, "-m", "psrt", "run", *counts, "--", *script("gpu_checks.py", folder)]
    output = run(command, folder, BYTEPS_FORCE_DISTRIBUTED=1, PSRT_TIMEOUT=120, **variables)
    verdicts, checks = Verdicts(Path(folder), machines * local_size, output), checks_in("gpu_checks.py")
    for check in checks:
        verdicts.assert_passed(check)
    return f"{len(checks)} checks"


def endings(folder, **variables):
    command = [sys.executable, "-m", "psrt", "run", "--workers", "2", "--", *script("gpu_endings.py")]
    assert "ranks with residuals: 2" in (output := run([*command, "save"], folder, **variables)), output
    output = run([*command, "interrupt"], folder, fails=True, **variables)
    assert "interrupted" in output, output
    return "a save at the end, and Ctrl-C"


def steps_for(library):
    gpus = 2 if library else torch.cuda.device_count()
    one_gpu = {"SHIM_GPUS": 1, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    steps = {
        "kernel parity": lambda folder: parity(folder, 2 if library else 120, library),
        "two workers on one GPU": lambda folder: job(folder, 2, 1, **one_gpu),
        "two ranks of a machine on one GPU": lambda folder: job(folder, 1, 2, **one_gpu),
        "how a script ends": lambda folder: endings(folder, **one_gpu),
        "a machine with a rank on each GPU": gpus > 1 and (lambda folder: job(folder, 1, gpus)),
        "two machines of two GPUs": gpus > 3 and (lambda folder: job(folder, 2, 2)),
    }
    for tool, cases in (("memcheck", 12), ("racecheck", 4), ("synccheck", 4)):
        steps[f"compute-sanitizer {tool}"] = not library and (lambda folder, t=tool, n=cases: parity(folder, n, tool=t))
    return steps


def outcome(step):
    if not step:
        return "skipped", "this machine cannot run it"
    started = time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as folder:
            return "passed", f"{step(folder)}, in {time.monotonic() - started:.0f} s"
    except AssertionError as error:
        return "FAILED", str(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", help="the kernels as tests/gpu/simulated.py builds them")
    library = parser.parse_args().library
    if library:
        os.environ["SHIM_LIBRARY"] = library
    elif not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing was checked")
    print("SIMULATED: no GPU is used, and the figures mean nothing" if library else torch.cuda.get_device_name(0))
    rig = rig_for(0)
    # First, while nothing else uses the GPU. This also compiles the kernels for the steps.
    for line in table(rig.open(), rig.place, *((1 << 14, 1) if library else (1 << 26, 20))):
        print(line, flush=True)
    steps, failed = steps_for(library), False
    with ThreadPoolExecutor(len(steps)) as threads:
        for name, (verdict, detail) in zip(steps, threads.map(outcome, steps.values()), strict=True):
            print(f"{verdict}: {name}: {detail}", flush=True)
            failed |= verdict == "FAILED"
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
