"""Takes up a script that reduces its gradients itself, once all ranks have seen it do that."""

import array
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from psrt.compression.rules import parse_rules
from psrt.log import logger
from psrt.tables import duration
from psrt.torch import _compat
from psrt.torch._adoption import models, optimizers, presence
from psrt.torch._adoption.report import REPORT
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.gathers import gather_objects
from psrt.torch._lockstep.by_hand import ByHand, Form, form_of
from psrt.torch._patches import group_reductions
from psrt.torch._replica.choice import LOSSY, Choice
from psrt.torch._runtime import residents, sessions
from psrt.torch._synchronizer.synchronizer import owner_of

_WHAT = "the script's own all-reduces"
_NO_CODEC = "no codec applies to them"
_LEAST_BYTES = 1 << 10
_PROBE_BYTES, _FASTER = 4 << 20, 3  # by which auto's codec must win


class _Watcher:
    """Whatever decides a call's way is the same on all ranks. Only a vote may depend on whose gradient a tensor is."""

    def __init__(self) -> None:
        self._calls, self._has_seen_gradient, self._is_decided = 0, False, False
        self._by_hand: ByHand | None = None
        self._calls_by_form = Counter[Form]()
        self._parameters: tuple[int, dict[torch.Size, list[weakref.ref[torch.Tensor]]]] = -1, {}

    def carry(self, group: Any, tensor: torch.Tensor, out: torch.Tensor, options: Any, stock: Callable[[], Any]) -> Any:
        if (self._is_decided and not self._by_hand) or not (op := _op_if_candidate(group, tensor, out, options)):
            return stock()
        if by_hand := self._by_hand:
            spec = by_hand.specs.get(form_of(tensor)) if sessions.is_running() else "none"
            if spec:
                return stock() if spec == "none" else by_hand.reduce(tensor, out, op, self._parameter_of(tensor))
            self._calls_by_form[form_of(tensor)] += 1  # it may be of a later model, or of a layer that was frozen
        else:
            self._calls += 1
            self._has_seen_gradient |= self._parameter_of(tensor) is not None
        work, count = stock(), self._calls_by_form[form_of(tensor)] if by_hand else self._calls
        if count.bit_count() == 1:  # so a script that reduces other things waits for few of its calls
            work.wait() if work else None
            out.flatten()[0].item()  # waits for a GPU
            by_hand.fit(self._trained_forms(by_hand.group)) if by_hand else self._decide(group, tensor.device)
        return work

    def _by_shape(self) -> dict[torch.Size, list[weakref.ref[torch.Tensor]]]:
        groups = [group["params"] for optimizer in optimizers.known() for group in optimizer.param_groups]
        if self._parameters[0] != (mark := hash(tuple((id(each), len(each)) for each in groups))):
            self._parameters = mark, {}
            for parameter in (p for each in groups for p in each if not torch.nn.parameter.is_lazy(p)):
                self._parameters[1].setdefault(parameter.shape, []).append(weakref.ref(parameter))
        return self._parameters[1]

    def _trained_forms(self, group: Group) -> list[Form]:
        known = (p for each in self._by_shape().values() for reference in each if (p := reference()) is not None)
        own = [form_of(p) for p in known if p.requires_grad and not owner_of(p)]
        return list(max(gather_objects(group, "by hand/(forms)", own), key=len))

    def _parameter_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        for parameter in (p for known in self._by_shape().get(tensor.shape, ()) if (p := known()) is not None):
            if (gradient := parameter.grad) is not None and _is_plain(gradient) and gradient.is_set_to(tensor):
                return None if owner_of(parameter) else parameter
        return None

    def _decide(self, torchs: dist.ProcessGroup, place: torch.device) -> None:
        """All ranks have finished a collective just now."""
        presence.give_up_on_absentees(list(range(torchs.size())))
        if models.objection_to_job() or (engine := sessions.current().engine).config.local_size == engine.size:
            self._is_decided = True
            return
        group = Group(engine, None, None if "PSRT_TIMEOUT" in engine.config.given else _compat.timeout_of(torchs))
        if not group.vote("by hand/(has seen a gradient)", [self._has_seen_gradient], "min").wait()[0]:
            return
        self._is_decided = True
        REPORT.note_model()
        choice, _ = models.settings_for(torch.nn.Module())
        if choice.goal and choice.goal.error == math.inf:
            choice = choice._replace(rules=parse_rules(choice.goal.down_to(4).codecs[-1]))
        (by_hand := ByHand(group, choice)).fit(forms := self._trained_forms(group))
        objection = _objection_to(choice) or _NO_CODEC * (set(by_hand.specs.values()) <= {"none"})
        if not objection and choice.goal:
            nbytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in forms)
            objection = _objection_by_clock(group, torchs, choice, place, nbytes)
        if objection:
            return models.leave_alone(_WHAT, objection, engine.rank == 0)
        self._by_hand, sessions.current().ends_with_the_others = by_hand, True
        if engine.rank == 0:
            logger.warning(
                "attached to %s: compressing those of gradients with %s. %s", _WHAT, choice.rules.text, LOSSY
            )


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_meta


def _op_if_candidate(group: Any, tensor: torch.Tensor, out: torch.Tensor, options: Any) -> str:
    is_matrix = _is_plain(tensor) and tensor.dim() > 1 and tensor.is_floating_point() and tensor.nbytes >= _LEAST_BYTES
    if not (is_matrix and group == dist.group.WORLD and group.size() > 1) or residents.is_capturing(tensor.device):
        return ""
    fits = out is tensor or (
        out.dtype == tensor.dtype and out.numel() * group.size() == tensor.numel() and not len(tensor) % group.size()
    )
    return fits * ("sum" if options.reduceOp == dist.ReduceOp.SUM else "mean" * (options.reduceOp == dist.ReduceOp.AVG))


def _objection_to(choice: Choice) -> str:
    if sessions.current().engine.config.pace != "lockstep":
        return "a pace needs DDP, fully_shard or psrt.torch.DistributedOptimizer"
    if choice.replay or any(rule.patterns not in ((), ("*",)) for rule in choice.rules.rules):
        return "the parameters have no names for a rule or a plan to match"
    if choice.objection_to_full_sharding():
        return f"{choice.rules.text} needs DDP or psrt.torch.DistributedOptimizer. Here, use rotate, quant or bf16"
    return ""


def _objection_by_clock(
    group: Group, torchs: dist.ProcessGroup, choice: Choice, place: torch.device, nbytes: int
) -> str:
    probe = torch.ones(max(2, min(nbytes, _PROBE_BYTES) // 4096), 1024, dtype=torch.float32, device=place)

    def seconds(reduce: Callable[[torch.Tensor], object]) -> float:
        for values in (probe[:1], probe):  # the first may connect or compile
            started = time.perf_counter()
            reduce(values)
            values[0, 0].item()
        return time.perf_counter() - started

    own = seconds(
        lambda values: group.start(
            [group.reduce("by hand/(probe)", values, values, "mean", codec=choice.rules.text)], None
        ).wait()
    )
    stocks = seconds(lambda values: dist.all_reduce(values.view(-1), group=torchs))
    own, stocks = group.tally("by hand/(times)", array.array("f", [own, stocks]), "min").wait()
    if stocks < _FASTER * own:
        return f"auto measured {duration(stocks)} for a sample, and {duration(own)} with {choice.rules.text}"
    return ""


def watch() -> None:
    """For a new default process group."""
    global _watcher
    _watcher = _Watcher()
    group_reductions.divert(_carry)


@_compat.untraced
def _carry(*call: Any) -> Any:
    return _watcher.carry(*call)


_watcher = _Watcher()
