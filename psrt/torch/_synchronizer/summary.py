"""What a wrapper logs about its compression and its pace, and about the settings that it leaves unused."""

from collections.abc import Iterator

from psrt.compression.layout import layout_of
from psrt.tables import size
from psrt.torch._replica.choice import LOSSY
from psrt.torch._replica.table import Table
from psrt.torch._synchronizer.synchronizer import Synchronizer

_LONG_PERIOD, _HIGH_GAIN = 100, 1.5


def log_summary(owner: Synchronizer) -> None:
    for line in (*_of_pace(owner), _summary(owner), *_unused_rules(owner.table), *_unused_variables(owner)):
        owner.table.log(line)


def _of_pace(owner: Synchronizer) -> Iterator[str]:
    if (pacer := owner.local_steps) is None:
        return
    pace, gain = pacer.pace, pacer.pace.lr / (1 - pacer.pace.momentum)
    if owner.table.is_model:
        yield f"training with {pacer.describe()}; between steps the model shows the weights of the last round"
    if (pace.quorum or 0) > pacer.engine.size and not pacer.engine.config.min_workers:
        yield f"the quorum of {pace.quorum} exceeds the job's size, so every round waits for all"
    if pace.momentum and gain > _HIGH_GAIN and pace.steps < _LONG_PERIOD:
        yield (
            f"outer momentum {pace.momentum:g} at lr {pace.lr:g} moves the weights {gain:.2g} times as far as the "
            f"workers went, which with a period of {pace.steps} steps is likely to slow training"
        )


def log_unused_compression(table: Table, reason: str) -> None:
    """For a wrapper that averages nothing."""
    choice = table.choice
    if not choice.is_exact:
        table.log(f"{choice.setting} is unused, since {reason}")


def _unused_rules(table: Table) -> Iterator[str]:
    sizes = {table.own_name(parameter): parameter.numel() for parameter in table.names}
    for rule in () if table.choice.replay else table.choice.rules.rules:
        if rule.patterns and not any(rule.matches(*item) for item in sizes.items()):
            yield f"the rule {rule.text!r} matches no parameter; names look like {next(iter(sizes), '')!r}"


def _unused_variables(owner: Synchronizer) -> Iterator[str]:
    config, choice = owner.table.engine.config, owner.table.choice
    if config.pace != "lockstep" and not (owner.table.is_model or owner.pacer):
        yield "PSRT_PACE is unused, since an optimizer's pace needs finish(): pass pace= to DistributedOptimizer"
    if choice.explicit and config.compression not in ("none", choice.rules.text):
        yield f"PSRT_COMPRESSION={config.compression} is unused, since the script passes compression= itself"
    if "PSRT_PLAN_DIR" in config.given and not (choice.goal or owner.auto):
        yield "PSRT_PLAN_DIR is unused, since only compression=auto makes plans"


def _summary(owner: Synchronizer) -> str:
    table, stock = owner.table, owner.source.stock
    config, choice = table.engine.config, table.choice
    spec = choice.rules.text
    if stock and stock.is_final:
        return f"a CUDA graph has captured {stock}, so the gradients stay with that, uncompressed"
    if compressor := choice.compressor:
        return f"compressing every gradient with {getattr(compressor, '__name__', type(compressor).__name__)}"
    if choice.goal and (owner.auto or table.is_fully_sharded):
        return "auto measures the first steps, then plans"
    if choice.goal and spec == "none" and not owner.pacer:
        left = f", and leaves the gradients to {stock}" if stock else ""
        return f"one machine, so auto compresses nothing{left}"
    if choice.replay:
        return f"replaying {choice.replay[1]}: {choice.replay[0]}"
    if spec == "none":
        has_one_way = choice.setting != "PSRT_COMPRESSION"
        how = f"change {choice.setting}" if has_one_way else "pass compression= or set PSRT_COMPRESSION"
        return f"gradients are exact; {how} to compress them"
    if not config.uses_servers:
        return f"gradients stay on this machine, so they are exact and {spec} is not applied"
    tensors = [table.tensor(parameter) for parameter in table.names if parameter.requires_grad]
    layouts = [layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec) for tensor in tensors]
    dense, sent = sum(layout.dense_bytes for layout in layouts), sum(layout.total_bytes for layout in layouts)
    bound = "at most " * any(layout.up.format.framed and not layout.codec.per_rank for layout in layouts)
    each = "a period" if owner.local_steps and not owner.in_lockstep else "a step"
    more = "and their weights' changes" if table.is_fully_sharded else f"{size(dense)} to {bound}{size(sent)} {each}"
    return (
        f"compressing {sum(layout.lossy for layout in layouts)} of {len(layouts)} gradients with {spec}, {more}; "
        f"1-D tensors and those under {table.min_bytes} bytes stay exact"
        f"{f'. {LOSSY}' * any(layout.lossy for layout in layouts)}"
    )
