"""Each worker of `psrt demo` runs this, with a spec string and a number of steps."""

import itertools
import sys
import time
from collections import defaultdict

from tqdm import tqdm

import psrt.torch as ps
from psrt.demo import workload


def _report(losses: tuple[float, float], seconds: dict[str, float], moved: ps.Stats) -> str:
    def per_step(total: float) -> str:
        return f"{1000 * total / moved.steps:6.1f} ms"

    seconds = {**seconds, "backward": seconds["backward"] - moved.wait_seconds}
    sent, dense = moved.bytes_sent / moved.steps / 1e6, moved.dense_bytes_sent / moved.steps / 1e6
    return "\n".join(
        [
            f"held-out loss      {losses[0]:.3f} -> {losses[1]:.3f}",
            f"bytes on the wire  {sent:.2f} MB a step from each worker; dense is {dense:.2f} MB ({dense / sent:.1f}x)",
            f"step time          {per_step(sum(seconds.values()) + moved.wait_seconds).strip()}",
            *(f"  {phase:<30}{per_step(total)}" for phase, total in seconds.items()),
            f"  {'waiting for peers and servers':<30}{per_step(moved.wait_seconds)}",
            f"  {'encoding (overlapped)':<30}{per_step(moved.encode_seconds)}",
            f"  {'decoding (overlapped)':<30}{per_step(moved.decode_seconds)}",
        ]
    )


def train(compression: str, steps: int) -> None:
    ps.init()
    leads = ps.rank() == 0
    corpus = workload.Corpus()
    network = workload.new_model(corpus)
    model = ps.DistributedDataParallel(network, compression=compression)
    optimizer = workload.new_optimizer(model)
    first_loss = corpus.held_out_loss(model)

    seconds: dict[str, float] = defaultdict(float)
    before = ps.stats()
    batches = itertools.islice(corpus.batches(ps.rank()), steps)
    progress = tqdm(batches, "training", steps, disable=not leads, unit="step", ncols=90, mininterval=1)
    for batch in progress:
        moments = [time.perf_counter()]
        loss = workload.loss_on(model, batch)
        moments.append(time.perf_counter())
        loss.backward()
        moments.append(time.perf_counter())
        optimizer.step()
        optimizer.zero_grad()
        moments.append(time.perf_counter())
        for phase, (start, end) in zip(("forward", "backward", "optimizer"), itertools.pairwise(moments), strict=True):
            seconds[phase] += end - start
        progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)

    if leads:
        print(_report((first_loss, corpus.held_out_loss(network)), seconds, ps.stats() - before))
    ps.shutdown()


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))
