"""What a `compression=` argument means."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from psrt.compression import foreign
from psrt.compression.rules import Rules, ordered, parse_rules, rule
from psrt.torch import _session
from psrt.torch.compression import FP16Compressor, NoneCompressor

_BUILT_IN = {NoneCompressor: "none", FP16Compressor: "fp16"}


class Choice(NamedTuple):
    rules: Rules
    compressor: Any = None  # the user's own, which runs before the codec
    takes_momentum: bool = False  # as in BytePS, the optimizer's momentum moves into the codec


def choose(compression: Any) -> Choice:
    _session.install_exit_hooks()
    if isinstance(compression, str):
        return Choice(parse_rules(compression))
    if isinstance(compression, Mapping):
        if foreign.is_foreign(compression):
            spec, takes_momentum = foreign.translate(compression)
            return Choice(ordered([rule("", spec, "compression parameters, as the spec ")]), None, takes_momentum)
        if all(isinstance(text, str) for pair in compression.items() for text in pair):
            return Choice(ordered(rule(conditions, spec) for conditions, spec in compression.items()))
    kind = compression if isinstance(compression, type) else type(compression)
    if kind in _BUILT_IN:
        return Choice(parse_rules(_BUILT_IN[kind]))
    if hasattr(compression, "compress") and hasattr(compression, "decompress"):
        return Choice(parse_rules("none"), compression)
    raise TypeError(
        "compression must be a spec string such as 'rotate:bits=2', a dictionary from name patterns to specs, "
        "BytePS's or GRACE's parameters with their 'compressor', or have compress and decompress methods, "
        f"but it is {compression!r}"
    )


def choose_for_gradients(compression: Any) -> Choice:
    """Joins the job if need be, but only once an explicit argument has proved sound."""
    return choose(_session.start().engine.config.compression if compression is None else compression)
