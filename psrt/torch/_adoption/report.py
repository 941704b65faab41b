"""What rank 0 says of a script that does not mention psrt: that it found nothing, or what it measured."""

import collections
import math
import operator
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from psrt import _exec
from psrt.log import logger
from psrt.protocol.progress import CodecStats
from psrt.tables import duration, size
from psrt.torch import _compat
from psrt.torch._adapters.model_steps import unmerged_steps
from psrt.torch._patches.callers import is_priming_optimizer
from psrt.torch._runtime import sessions
from psrt.torch._synchronizer.synchronizer import Synchronizer
from psrt.transport.traffic import bytes_to_other_hosts

_STEPS_KEPT, _MODELS_LISTED = 1000, 3
_LOSSY, _EXACT, _LOCAL = "with compression", "without compression", "in local steps"
_STEPS_BEFORE_ADVICE, _WAITS_TOO_LONG = 20, 0.7


def _passes(count: int) -> str:
    return f"{count} backward pass{'es' * (count != 1)}"


class _Steps:
    """Of one model, from one exchange to the next."""

    def __init__(self) -> None:
        self.count, self.prefix, self._last, self._by_stock = 0, "", 0.0, 0
        self._seconds = {words: collections.deque[float](maxlen=_STEPS_KEPT) for words in (_LOSSY, _EXACT, _LOCAL)}
        self._local_steps, self._waited = 0, 0.0

    def add(self, owner: Synchronizer) -> None:
        now, is_local, waited = time.monotonic(), not owner.in_lockstep, owner.table.engine.meter.wait_seconds
        if self.count > 1:  # DDP rebuilds its buckets in the second
            self._seconds[_LOCAL if is_local else _LOSSY if owner.lockstep.was_lossy else _EXACT].append(
                now - self._last
            )
        self.count, self.prefix, self._last = self.count + 1, owner.table.holders_prefix, now
        self._by_stock, self._local_steps = owner.lockstep.stock_steps, self._local_steps + is_local
        if self.count == 2:
            self._waited = waited
        elif self.count == _STEPS_BEFORE_ADVICE and not (owner.pacer or owner.auto) and owner.table.crosses_servers:
            self._advise(owner, (waited - self._waited) / sum(self._seconds[_LOSSY] or [math.inf]))

    def _advise(self, owner: Synchronizer, waiting: float) -> None:
        if waiting > _WAITS_TOO_LONG:
            owner.table.announce(
                f"steps wait {waiting:.0%} of their time, so local steps may be sooner: try --pace auto"
            )

    def __str__(self) -> str:
        medians = [
            f"{duration(statistics.median(seconds))} {words}" for words, seconds in self._seconds.items() if seconds
        ]
        timing = f"; median step {', '.join(medians)}" if medians else ""
        by_stock = f", {self._by_stock} of them through torch" * bool(self._by_stock)
        passes = self.count - self._local_steps
        parts = [f"took {self._local_steps} local steps"] * bool(self._local_steps)
        parts += [f"exchanged gradients in {_passes(passes)}"] * bool(passes or not parts)
        return f"{self.prefix} {', and '.join(parts)}{by_stock}{timing}"


class _Report:
    def __init__(self) -> None:
        self._has_spoken_of_models = False
        self._speaker = 0  # its process
        self._models: list[_Steps] = []
        self._codecs: dict[str, CodecStats] = {}  # a model that is dropped takes its own along

    def note_rank(self) -> None:
        self._speaker = os.getpid() if dist.get_rank() == 0 else 0
        sessions.before_exit.append(self.finish)

    def note_model(self) -> None:
        self._has_spoken_of_models = True
        _exec.report_outcome()

    def watch_steps(self) -> None:
        register_optimizer_step_post_hook(_after_step)

    def after_step(self, optimizer: torch.optim.Optimizer) -> None:
        """So that a long run does not hear it only at its end. Not before the step, whose closure may run the model."""
        if self._has_spoken_of_models or is_priming_optimizer():
            return
        self.note_model()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if rank == 0 and not sessions.has_wrappers():
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            _exec.say_nothing_was_found(any(map(_compat.is_of_fsdp1, parameters)), ranks > 1)

    def follow(self) -> Callable[[Synchronizer], None]:
        self._models.append(steps := _Steps())

        def add(owner: Synchronizer) -> None:
            steps.add(owner)
            self._codecs |= owner.table.engine.meter.codecs

        return add

    def finish(self) -> None:
        """When the script destroys its process group or exits, whichever comes first."""
        if self._speaker == os.getpid() and self._has_spoken_of_models and sessions.is_running():
            self._speaker = 0
            for line in self._lines():
                logger.warning("summary: %s", line)

    def _lines(self) -> Iterator[str]:
        engine = sessions.current().engine
        stats, roster = engine.stats, engine.observer.roster
        busiest = sorted(self._models, key=lambda steps: -steps.count)
        yield from map(str, busiest[:_MODELS_LISTED])
        for model, steps in filter(operator.itemgetter(1), unmerged_steps.items()):
            yield (
                f"the weights of {model} lack up to {steps} step{'s' * (steps != 1)} that came after its last round: "
                "to keep all, call psrt.torch.finish(model) on every rank before the last save"
            )
        if rest := busiest[_MODELS_LISTED:]:
            passes = _passes(sum(steps.count for steps in rest))
            yield f"{len(rest)} more model{'s' * (len(rest) != 1)} exchanged gradients in {passes}"
        if not (roster and engine.config.uses_servers):
            return
        dense, sent = stats.dense_bytes_sent, stats.bytes_sent
        if dense > sent:
            saved = f"{size(dense - sent)} ({dense / sent:.1f}x)"
            yield f"rank 0 sent {size(sent)} in place of {size(dense)}, which saved {saved}"
        else:
            yield f"rank 0 sent {size(sent)} through psrt, and saved nothing"
        own = {engine.config.scheduler_port, *(server.port for server in roster.servers)}
        if outside := bytes_to_other_hosts(own):
            yield f"rank 0 sent another {size(outside)} to other hosts over TCP, outside psrt"
        for spec, codec in (self._codecs | stats.codecs).items():
            yield f"{spec} is lossy: its last sampled error was {codec.relative_error:.2g} of the gradient's norm"


REPORT = _Report()


@_compat.untraced
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    REPORT.after_step(optimizer)
