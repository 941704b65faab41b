"""Runs scripts that never mention psrt on two test hosts under torchrun: on Gloo, and under `psrt exec`."""

import argparse
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.network import INTERFACE, bits_per_second, shaped_hosts
from psrt.tables import size, table

EXAMPLES = Path(__file__).parents[1] / "examples/unchanged"
SCRIPTS = "ddp", "hsdp", "trainer_lora", "accelerate_loop", "lightning_fit"
_STEP_LINE = "'learning_rate'"  # Trainer's


class Outcome(NamedTuple):
    output: str
    bytes_sent: int  # by all hosts, from start to end
    bytes_by_step: list[int]  # the same, whenever Trainer logged

    @property
    def losses(self) -> list[float]:
        return [float(loss) for loss in re.findall(r"held-out loss ([\d.]+)", self.output)]


def fetch_pretrained_model() -> None:
    """The test hosts reach no other network."""
    import transformers

    for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM):
        kind.from_pretrained("distilbert/distilgpt2")


def run_on_hosts(
    command: Sequence[str | Path], ranks_on_each: int = 1, rate: float | None = None, count: int = 2, **variables: str
) -> Outcome:
    """`command` is what follows torchrun's options."""
    own = {"GLOO_SOCKET_IFNAME": INTERFACE, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    with shaped_hosts(count, rate) as hosts, tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as cleanup:
        (reading, writing), agents = os.pipe(), []
        torchrun = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nnodes={count}",
            f"--nproc-per-node={ranks_on_each}",
        ]
        for index, host in enumerate(hosts):
            words = host.command(*torchrun, f"--node-rank={index}", f"--master-addr={hosts[0].address}")
            environment = {**os.environ, **own, **variables}
            agents.append(
                subprocess.Popen([*words, *command], stdout=writing, stderr=writing, cwd=folder, env=environment)
            )
            cleanup.enter_context(agents[-1])
            cleanup.callback(agents[-1].terminate)
        os.close(writing)
        lines, by_step = [], []
        for line in cleanup.enter_context(open(reading)):
            lines.append(line)
            if _STEP_LINE in line:
                by_step += [sum(host.bytes_sent() for host in hosts)] * line.count(_STEP_LINE)
        if any(agent.wait() for agent in agents):
            raise RuntimeError(f"the job failed:\n{''.join(lines)}")
        return Outcome("".join(lines), sum(host.bytes_sent() for host in hosts), by_step)


def run_example(name: str, compression: str | None, *arguments: str, rate: float | None = None) -> Outcome:
    """Without psrt if `compression` is None."""
    through = ["-m", "psrt", "exec", "--compression", compression] if compression else []
    command = [*through, str(EXAMPLES / f"{name}.py"), *arguments]
    return run_on_hosts(command, 2 if name == "hsdp" else 1, rate, PSRT_REPLICA_CHECK="error")


def _bytes_a_step(outcome: Outcome) -> float | None:
    """In the last third of the steps, which leaves out the initial broadcast and auto's measurements."""
    late = sorted(outcome.bytes_by_step)[2 * len(outcome.bytes_by_step) // 3 :]
    return (late[-1] - late[0]) / (len(late) - 1) * 2 if len(late) > 2 else None  # both hosts log each step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="*", default=SCRIPTS, help=", ".join(SCRIPTS))
    parser.add_argument("--compression", nargs="+", default=["none", "rotate"])
    parser.add_argument("--rate", type=bits_per_second, help="such as 100mbit; unshaped by default")
    options = parser.parse_args()
    if "trainer_lora" in options.scripts:
        fetch_pretrained_model()
    rows = [("", "", "whole run", "fewer", "a late step", "median step", "held-out loss on each rank")]
    for name in options.scripts:
        arguments = ["--logging_steps=1"] * (name == "trainer_lora")
        outcomes = {
            spec: run_example(name, spec, *arguments, rate=options.rate) for spec in (None, *options.compression)
        }
        for spec, outcome in outcomes.items():
            fewer, late = outcomes[None].bytes_sent / outcome.bytes_sent, _bytes_a_step(outcome)
            step, losses = re.findall(r"median step (.*)", outcome.output), set(outcome.losses)
            figures = size(outcome.bytes_sent), f"{fewer:.1f}x", size(late) if late else "", "".join(step[:1])
            rows.append((name, spec or "Gloo", *figures, ", ".join(f"{loss:.6f}" for loss in losses)))
    print("\n".join(table(rows, left=(0, 1))))


if __name__ == "__main__":
    main()
