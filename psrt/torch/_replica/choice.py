"""What a `compression=` argument means."""

import glob
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from psrt import _exec
from psrt.compression import foreign
from psrt.compression.codec import Codec
from psrt.compression.rules import Rules, ordered, parse_rules, rule
from psrt.compression.small_tensors import Tensor, min_bytes_by_cost
from psrt.compression.spec import parse_spec
from psrt.config import Config
from psrt.errors import SetupError
from psrt.planner.goal import Goal, is_auto, parse_goal
from psrt.planner.plan import Plan, is_plan_path, load_plan
from psrt.torch._runtime import sessions
from psrt.torch._runtime.buffers import dtype_name
from psrt.torch.compression import FP16Compressor, NoneCompressor

LOSSY = "This is lossy: compare the loss with that of a run with the codec none"
_BUILT_IN = {NoneCompressor: "none", FP16Compressor: "fp16"}


def trained_tensors(named_parameters: Iterable[tuple[str, torch.Tensor]], rules: Rules) -> list[Tensor]:
    known = ((name, p) for name, p in named_parameters if p.requires_grad and not torch.nn.parameter.is_lazy(p))
    return [(dtype_name(p), tuple(p.shape), rules.codec_for(name, p.numel())) for name, p in known]


class Choice(NamedTuple):
    rules: Rules
    compressor: Any = None  # the user's own, which runs before the codec
    takes_momentum: bool = False  # as in BytePS, the optimizer's momentum moves into the codec
    goal: Goal | None = None  # auto's, whose latest plan the rules are
    replay: tuple[Plan, str] | None = None  # with its path
    explicit: bool = False  # the script's own, rather than PSRT_COMPRESSION
    min_bytes: int = Config.min_compress_bytes  # smaller tensors stay exact, unless the user's variable says otherwise

    @property
    def setting(self) -> str:
        """Where the user changes it."""
        return "compression=" if self.explicit else "--compression" if _exec.is_active() else "PSRT_COMPRESSION"

    def fitted_to(self, named_parameters: Iterable[tuple[str, torch.Tensor]]) -> "Choice":
        """With the threshold for small tensors that follows from their cost. A plan has its own."""
        if self.replay or self.rules.text == "none":
            return self
        config = sessions.current().engine.config
        return self._replace(min_bytes=min_bytes_by_cost(trained_tensors(named_parameters, self.rules), config))

    @property
    def is_stateful(self) -> bool:
        return any(rule.codec.stateful for rule in self.rules.rules)

    def objection_to_full_sharding(self) -> str:
        if self.compressor:
            return "a compressor class needs a mean that every rank receives"
        codecs = map(parse_spec, self.goal.codecs) if self.goal else (rule.codec for rule in self.rules.rules)
        return next(filter(None, (codec.objection_to_relays() for codec in codecs)), "")

    def strongest(self) -> "Choice":
        """For `auto` on a link that it has not measured, and takes to be slow."""
        assert self.goal is not None
        return self._replace(rules=parse_rules(self.goal.codecs[-1] if self.goal.error == math.inf else "none"))

    @property
    def is_exact(self) -> bool:
        return self.rules.text == "none" and not self.goal and not self.compressor


class _RulesByName(Rules):
    """Looks names up, since a plan has too many to match one by one."""

    def __init__(self, codecs: Mapping[str, str]) -> None:
        self._codecs, patterns = dict(codecs), dict[str, list[str]]()
        for name, spec in codecs.items():
            patterns.setdefault(spec, []).append(re.sub(r"[\s,;<>=]", "?", glob.escape(name)))
        super().__init__(rule(" ".join(names), spec) for spec, names in patterns.items() if spec != "none")

    def codec_for(self, name: str, length: int) -> Codec:
        return parse_spec(self._codecs.get(name, "none"))


def rules_by_name(codecs: Mapping[str, str]) -> Rules:
    return _RulesByName(codecs)


def _is_planned(compression: Any) -> bool:
    planned_text = isinstance(compression, str) and (is_auto(compression) or is_plan_path(compression))
    return planned_text or isinstance(compression, os.PathLike)


def choose_for_model(compression: Any) -> Choice:
    """Also takes `auto` and the path of a plan."""
    sessions.install_exit_hooks()
    if not _is_planned(compression):
        return choose(compression)
    if isinstance(compression, str) and is_auto(compression):
        return Choice(parse_rules("none"), goal=parse_goal(compression), min_bytes=0)
    path = os.fspath(compression).strip()
    plan = load_plan(path)
    return Choice(rules_by_name(plan.codecs), replay=(plan, path), min_bytes=plan.min_compress_bytes)


def choose(compression: Any) -> Choice:
    sessions.install_exit_hooks()
    if _is_planned(compression):
        raise SetupError(
            f"compression={compression!r} is for a whole model: give it to DistributedDataParallel or "
            "DistributedOptimizer, and name a codec here"
        )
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
    if isinstance(compression, Choice):
        return compression
    if compression is None:
        return choose_for_model(sessions.start().engine.config.compression)
    return choose_for_model(compression)._replace(explicit=True)
