"""Which codec each tensor gets: rules such as `*embed* -> sparse; size>=1M -> rotate:bits=1; rotate`."""

import operator
import re
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from psrt.compression.codec import Codec
from psrt.compression.layout import FLOATS
from psrt.compression.spec import parse_spec
from psrt.errors import SetupError

_SIZE = re.compile(r"\bsize\s*(>=|<=|>|<)\s*([^\s,]*)", re.IGNORECASE)
_COUNT = re.compile(r"(\d[\d_]*(?:\.\d+)?(?:e\d+)?)([kmg]?)", re.IGNORECASE)
_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # any may match
    sizes: tuple[tuple[Callable[[float, float], bool], float], ...]  # all must hold
    codec: Codec
    text: str

    def matches(self, name: str, length: int) -> bool:
        named = any(pattern == name or fnmatchcase(name, pattern) for pattern in self.patterns) or not self.patterns
        return named and all(compare(length, bound) for compare, bound in self.sizes)


class Rules:
    """The first rule that matches decides. A tensor that none matches stays exact."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.rules = tuple(rules)
        self.text = "; ".join(rule.text for rule in self.rules) or "none"

    def codec_for(self, name: str, length: int) -> Codec:
        return next((rule.codec for rule in self.rules if rule.matches(name, length)), parse_spec("none"))


def _size(comparison: str, text: str, source: str) -> tuple[Callable[[float, float], bool], float]:
    count = _COUNT.fullmatch(text)
    if not count:
        raise SetupError(f"{source}: size{comparison}{text} needs a number of elements, such as 50000 or 1.5M")
    return _COMPARISONS[comparison], float(count[1].replace("_", "")) * _MULTIPLES[count[2].lower()]


def rule(conditions: str, spec: str, source: str = "compression") -> Rule:
    codec = parse_spec(spec.strip(), source)
    sizes = tuple(_size(comparison, text, source) for comparison, text in _SIZE.findall(conditions))
    patterns = tuple(_SIZE.sub(" ", conditions).replace(",", " ").split())
    if odd := [pattern for pattern in patterns if re.search("[<>=]", pattern)]:
        raise SetupError(f"{source}: {odd[0]!r} is neither a name pattern nor a condition such as size>=1M")
    return Rule(patterns, sizes, codec, f"{conditions.strip()} -> {codec.spec}" if patterns or sizes else codec.spec)


def ordered(rules: Iterable[Rule], source: str = "compression") -> Rules:
    result = Rules(rules)
    for earlier, later in zip(result.rules, result.rules[1:], strict=False):
        if not earlier.sizes and earlier.patterns in ((), ("*",)):
            raise SetupError(
                f"{source}: {later.text!r} can never apply, since {earlier.text!r} comes first and takes all"
            )
    return result


def parse_rules(text: str, source: str = "compression") -> Rules:
    """A lone spec is a rule for every tensor."""
    items = (item.rpartition("->") for item in re.split(r"[;\n]", text) if item.strip())
    return ordered((rule(conditions, spec, source) for conditions, _, spec in items), source)


def applied_spec(codec: Codec, dtype: str, length: int, min_bytes: float) -> str:
    """Small tensors stay exact, and so do those that are not real floating point."""
    if dtype not in FLOATS:
        return "none"
    item_bytes = int(dtype[-2:]) // 8
    gains_nothing = codec.name in ("fp16", "bf16") and item_bytes == 2
    return codec.exact_spec if length * item_bytes < min_bytes or gains_nothing else codec.spec
