"""All that needs a GPU, which `make gpu-check` runs. It needs no network.

With --library, the same steps run on the simulated device. That tests this script, and shows nothing about a GPU.
"""

import argparse
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
# Last, so that an installed psrt comes before the checkout's, which has no native module.
sys.path += [str(HERE.parent / "support"), str(ROOT)]

import torch  # noqa: E402
from processes import environment, free_port, script  # noqa: E402
from verdicts import SharedJob, Verdicts, checks_in  # noqa: E402

PSRT = sys.executable, "-m", "psrt"
WAYS = "ddp", "autocast", "scaler", "accumulate", "hsdp", "collective"
TIMING_SHARE = 0.25  # of the time, which the checks leave to the steps that need the GPU to themselves


class Step:
    """Runs commands until its deadline, and keeps all that they print."""

    def __init__(self, folder, deadline):
        self.folder, self._deadline, self.log = Path(folder), deadline, ""

    def run(self, *commands, fails=False, **variables):
        """Side by side. Returns their output."""
        path = self.folder / "output"
        with path.open("w") as file:
            streams = {"stdout": file, "stderr": file, "cwd": self.folder, "start_new_session": True}
            children = [subprocess.Popen(command, env=environment(**variables), **streams) for command in commands]
            try:
                codes = [child.wait(max(0, self._deadline - time.monotonic())) for child in children]
            except subprocess.TimeoutExpired:
                codes = None
                stop(children)
        output = path.read_text(errors="replace")
        self.log += "".join(f"$ {' '.join(map(str, command))}\n" for command in commands) + output
        assert codes is not None, "stopped at the time limit"
        assert any(codes) == fails, f"the exit codes are {codes}"
        return output


def stop(children):
    """SIGABRT makes Python show where each thread is."""
    import psutil

    alive = [psutil.Process(child.pid) for child in children if child.poll() is None]
    everyone = [process for parent in alive for process in (*parent.children(recursive=True), parent)]
    for number in (signal.SIGABRT, signal.SIGKILL):
        for process in psutil.wait_procs(everyone, 2 * (number == signal.SIGKILL))[1]:
            process.send_signal(number)


def doctor(step):
    output = step.run([*PSRT, "doctor"])
    return "; ".join(
        " ".join(line.split()) for line in output.splitlines() if re.match("torch|CU|NCCL|CuPy|kern", line)
    )


def parity(step, cases, library=None, tool=None):
    command = [sys.executable, HERE / "parity.py", "--cases", str(cases), *["--library", library] * bool(library)]
    if not tool:
        return step.run(command).splitlines()[-1]
    # torch and CuPy probe the driver with calls that may fail, and they check their own.
    command = [sanitizer(), "--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no", *command]
    output = step.run(command, PYTORCH_NO_CUDA_MEMORY_CACHING=1)  # or an overrun would stay inside torch's pool
    return "; ".join(line.strip("= ") for line in output.splitlines()[-2:])


def sanitizer():
    return shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")


def job(step, name, machines, local_size, **variables):
    counts = ["--workers", str(machines), "--servers", "1", "--local-size", str(local_size)]

    def start(folder):
        command, size = [*PSRT, "run", *counts, "--", *script(name, folder)], machines * local_size
        try:
            return Verdicts(folder, size, step.run(command, BYTEPS_FORCE_DISTRIBUTED=1, **variables))
        except AssertionError as error:
            return Verdicts(folder, size, str(error), job_failed=True)

    shared, failures = SharedJob(start, checks_in(name), step.folder), {}
    for check in shared.checks:
        try:
            shared.assert_passed(check)
        except AssertionError as error:
            failures[check] = error
    step.log += "".join(f"{check}: {error}\n" for check, error in failures.items())
    assert not failures, f"the report has the failures of {', '.join(failures)}"
    return f"{len(checks_in(name))} checks"


def endings(step):
    command = [*PSRT, "run", "--workers", "2", "--", *script("gpu_endings.py")]
    assert "ranks with residuals: 2" in step.run([*command, "save"])
    assert "interrupted" in step.run([*command, "interrupt"], fails=True)
    return "a save at the end, and Ctrl-C"


def under_torchrun(step, compression, local_size, *arguments):
    """The README's command on two machines, or without psrt if `compression` is None. Returns results by way."""
    through = ["-m", "psrt", "exec", "--compression", compression] if compression else []
    through += [HERE / "on_rig.py"] * ("SHIM_LIBRARY" in os.environ)
    options = [
        "--nnodes=2",
        f"--nproc-per-node={local_size}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    rest = [*through, ROOT / "benchmarks/plain_gpt.py", *arguments]
    commands = ([sys.executable, "-m", "torch.distributed.run", *options, f"--node-rank={n}", *rest] for n in range(2))
    output, results = step.run(*commands, PSRT_REPLICA_CHECK="error"), {}
    for result in map(json.loads, re.findall(r'\{"way.*?\}', output)):
        first = results.setdefault(result["way"], result)
        assert first["loss"] == result["loss"], f"the replicas differ under {result['way']}"
    assert "the CPUs do the codecs' work" not in output, "the kernels were not used"
    assert not compression or output.count(": attached to") >= len(results), "psrt did not attach"
    return results


def readme_command(step, compression, tolerance, *arguments):
    stock, own = (under_torchrun(step, each, 2, *arguments) for each in (None, compression))
    gaps = {way: own[way]["loss"] - stock[way]["loss"] for way in stock}
    assert gaps and all(abs(gap) <= tolerance for gap in gaps.values()), f"the losses differ from stock's by {gaps}"
    return f"held-out loss minus stock's: {', '.join(f'{way} {gap:+.1e}' for way, gap in gaps.items())}"


def step_times(step, *arguments):
    seconds = {
        each or "stock": under_torchrun(step, each, 1, "autocast", *arguments) for each in (None, "rotate", "auto")
    }
    return ", ".join(f"{name} {1000 * result['autocast']['step_seconds']:.1f} ms" for name, result in seconds.items())


def throughput(step, *arguments):
    command = [
        sys.executable,
        *[HERE / "on_rig.py"] * ("SHIM_LIBRARY" in os.environ),
        ROOT / "benchmarks/gpu_kernels.py",
    ]
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(step.folder)]))
    (step.folder / "benchmarks").symlink_to(ROOT / "benchmarks")
    return f"\n{step.run([*command, *arguments], PYTHONPATH=paths, RANK=0)}"


def steps_for(library):
    """Those that check, most important first, and those that measure."""
    bound, small = functools.partial, ["--width=64", "--depth=2", "--context=16", "--batch=2"] * bool(library)
    apart = {"APART": int(not library and torch.cuda.device_count() < 4) or ""}
    one_gpu = {"SHIM_GPUS": 1, "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    ways = [way for way in WAYS if not (library and way == "scaler")]  # fp16 is slow on a CPU

    def readme(compression, tolerance, steps, ways):
        return lambda step: readme_command(step, compression, tolerance, *ways, f"--steps={steps}", *small)

    checks = {
        "psrt doctor": not library and doctor,
        "kernel parity": bound(parity, cases=2 if library else 60, library=library),
        "the README's command with none, 2 x 2 ranks": readme("none", 0.01, 8, ways),
        "the README's command with rotate, 2 x 2 ranks": readme("rotate", 0.15, 8, ways),
        "the README's command with auto, 2 x 2 ranks": readme("auto", 0.15, 34, ["autocast", "hsdp"]),
        "codecs and wrappers, 2 x 2 ranks": bound(job, name="gpu_checks.py", machines=2, local_size=2, **apart),
        "collectives in backward, 2 x 2 ranks": bound(
            job, name="gpu_order_checks.py", machines=2, local_size=2, **apart
        ),
        "codecs and wrappers, 2 x 1 ranks": bound(job, name="gpu_checks.py", machines=2, local_size=1),
        "two ranks of a machine on one GPU": bound(job, name="gpu_checks.py", machines=1, local_size=2, **one_gpu),
        "how a script ends": endings,
    }
    for tool, cases in (("memcheck", 12), ("racecheck", 2), ("synccheck", 2)):
        checks[f"compute-sanitizer {tool}"] = not library and sanitizer() and bound(parity, cases=cases, tool=tool)
    large = small or ["--width=768", "--depth=12", "--context=256", "--batch=32"]
    return checks, {
        "kernel throughput": lambda step: throughput(step, *["--elements=16384", "--repeats=1"] * bool(library)),
        "a late step, 2 x 1 ranks": lambda step: step_times(step, "--steps=70", *large),
    }


def outcome(work, deadline):
    """A verdict, a line about it, and the log."""
    started = time.monotonic()
    if not work or started > deadline:
        return "FAILED" if work else "skipped", "no time was left" if work else "this machine cannot run it", ""
    with tempfile.TemporaryDirectory() as folder:
        step = Step(folder, deadline)
        try:
            detail = work(step)
            return "passed", f"in {time.monotonic() - started:.0f} s: {detail}", step.log
        except Exception as error:
            return "FAILED", str(error)[-1500:] or repr(error), step.log + traceback.format_exc()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", help="the kernels as tests/gpu/simulated.py builds them")
    parser.add_argument("--only", default="", help="a regular expression for the steps' names")
    parser.add_argument("--seconds", type=float, default=420, help="for all steps")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.txt"))
    options, started = parser.parse_args(), time.monotonic()
    os.environ |= {
        "PYTHONFAULTHANDLER": "1",
        "OMP_NUM_THREADS": "1",
        "NCCL_SOCKET_IFNAME": "lo",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if options.library:
        os.environ["SHIM_LIBRARY"] = options.library
        lines = ["SIMULATED: no GPU is used, and the figures mean nothing"]
    elif torch.cuda.is_available():
        lines = [f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}, torch {torch.__version__}"]
    else:
        sys.exit(f"torch {torch.__version__} sees no GPU, so nothing was checked")
    print(lines[0], flush=True)
    logs, lanes = [], max(1, min(4, len(os.sched_getaffinity(0)) // 2))
    for steps, at_once, share in zip(steps_for(options.library), (lanes, 1), (1 - TIMING_SHARE, 1), strict=True):
        names, deadline = [name for name in steps if re.search(options.only, name)], started + share * options.seconds
        with ThreadPoolExecutor(at_once) as threads:
            outcomes = threads.map(outcome, map(steps.get, names), [deadline] * len(names))
            for name, (verdict, detail, log) in zip(names, outcomes, strict=True):
                lines.append(f"{verdict}: {name}: {detail}")
                logs.append(f"\n===== {name}\n{log}")
                print(lines[-1], flush=True)
                options.report.write_text("\n".join(lines + logs))
    print(f"The report, with every step's output, is in {options.report}")
    sys.exit(int(any(line.startswith("FAILED") for line in lines)))


if __name__ == "__main__":
    main()
