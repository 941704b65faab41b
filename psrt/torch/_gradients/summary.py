"""What a wrapper logs about its compression, and about the settings that it leaves unused."""

from collections.abc import Iterator

from psrt.compression.layout import layout_of
from psrt.compression.small_tensors import bytes_sent, min_bytes_by_cost
from psrt.tables import size
from psrt.torch._codecs.choice import trained_tensors
from psrt.torch._gradients.gradients import Gradients

LOSSY = "This is lossy: compare the loss with that of a run with the codec none"
_WORTH_SAYING = 1.5


def log_summary(gradients: Gradients) -> None:
    for line in (_summary(gradients), *_unused_rules(gradients), *_unused_variables(gradients)):
        gradients.log(line)


def log_unused_compression(gradients: Gradients, reason: str) -> None:
    """For a wrapper that averages nothing."""
    choice = gradients.choice
    if not choice.is_exact:
        gradients.log(f"{choice.setting} is unused, since {reason}")


def _unused_rules(gradients: Gradients) -> Iterator[str]:
    sizes = {gradients.own_name(parameter): parameter.numel() for parameter in gradients.names}
    for rule in () if gradients.choice.replay else gradients.choice.rules.rules:
        if rule.patterns and not any(rule.matches(*item) for item in sizes.items()):
            yield f"the rule {rule.text!r} matches no parameter; names look like {next(iter(sizes), '')!r}"


def _unused_variables(gradients: Gradients) -> Iterator[str]:
    config, choice = gradients.group.engine.config, gradients.choice
    if choice.explicit and config.compression not in ("none", choice.rules.text):
        yield f"PSRT_COMPRESSION={config.compression} is unused, since the script passes compression= itself"
    if "PSRT_PLAN_DIR" in config.given and not choice.goal:
        yield "PSRT_PLAN_DIR is unused, since only compression=auto makes plans"


def _summary(gradients: Gradients) -> str:
    config, choice = gradients.group.engine.config, gradients.choice
    spec = choice.rules.text
    if gradients.stock and gradients.stock.is_final:
        return f"a CUDA graph has captured {gradients.stock}, so the gradients stay with that, uncompressed"
    if compressor := choice.compressor:
        return f"compressing every gradient with {getattr(compressor, '__name__', type(compressor).__name__)}"
    if choice.goal and gradients.auto:
        return "auto measures the first steps, then plans"
    if choice.goal:
        left = f", and leaves the gradients to {gradients.stock}" if gradients.stock else ""
        return f"one machine, so auto compresses nothing{left}"
    if choice.replay:
        return f"replaying {choice.replay[1]}: {choice.replay[0]}"
    if spec == "none":
        has_one_way = choice.setting != "PSRT_COMPRESSION"
        how = f"change {choice.setting}" if has_one_way else "pass compression= or set PSRT_COMPRESSION"
        return f"gradients are exact; {how} to compress them"
    if not config.uses_servers:
        return f"gradients stay on this machine, so they are exact and {spec} is not applied"
    tensors = [gradients.tensor(parameter) for parameter in gradients.names if parameter.requires_grad]
    layouts = [layout_of(tensor.dtype, tensor.shape, tensor.op, tensor.codec) for tensor in tensors]
    dense, sent = sum(layout.dense_bytes for layout in layouts), sum(layout.total_bytes for layout in layouts)
    bound = "at most " * any(layout.up.format.framed and not layout.codec.per_rank for layout in layouts)
    return (
        f"compressing {sum(layout.lossy for layout in layouts)} of {len(layouts)} gradients with {spec}, "
        f"{size(dense)} to {bound}{size(sent)} a step; "
        f"1-D tensors and those under {gradients.min_bytes} bytes stay exact{_on_small_tensors(gradients)}"
        f"{f'. {LOSSY}' * any(layout.lossy for layout in layouts)}"
    )


def _on_small_tensors(gradients: Gradients) -> str:
    tensors = trained_tensors(((gradients.own_name(p), p) for p in gradients.names), gradients.choice.rules)
    least = min_bytes_by_cost(tensors, gradients.group.engine.config)
    gain = bytes_sent(tensors, gradients.min_bytes) / max(1, bytes_sent(tensors, least))
    return f". BYTEPS_MIN_COMPRESS_BYTES={least} would send {gain:.2g} times less" if gain >= _WORTH_SAYING else ""
