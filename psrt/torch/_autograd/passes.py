"""Which averagers a backward pass has reached, and their exchange when it ends."""

import functools
import threading
import weakref
from collections.abc import Iterable, Sequence

import torch

from psrt.torch import _compat
from psrt.torch._autograd.averager import SLOTS, Averager
from psrt.torch._autograd.backward_end import BackwardEnd
from psrt.torch._autograd.roll_call import are_complete
from psrt.torch._runtime import sessions

_lock = threading.RLock()  # each device runs backward on a thread of its own
_reached: set[Averager] = set()
_unreduced: set[Averager] = set()  # FSDP keeps their gradients of this pass
_unfinalized: set[Averager] = set()  # FSDP reduces the rest of theirs after backward
_awaited: "weakref.WeakSet[Averager]" = weakref.WeakSet()  # by ranks whose backward pass reached them


def on_gradients(averager: Averager, parameters: Sequence[torch.Tensor], are_final: bool = True) -> None:
    if averager.synchronizer.owns(parameters[0]) and (averager.table.is_model or averager.synchronizer.in_lockstep):
        with _lock:
            is_first = averager not in _reached
            _reached.add(averager)
            if not averager.table.shard or _compat.backward_pass_number() != -1:
                _backward_end.request()
            averager.on_gradients(parameters, are_final, is_first)


def on_fsdp_end(unreduced: set[Averager], goes_on: bool) -> None:
    _unreduced.update(unreduced)
    _unfinalized.update(unreduced if goes_on else ())
    if _compat.backward_pass_number() == -1:
        _on_end()
    elif _unreduced:
        _backward_end.request()


def _notice_failure() -> None:
    if _backward_end.take_failure():
        for averager in _reached:
            averager.distrust_sent()


def _on_end() -> None:
    _notice_failure()
    ended = _reached - _unfinalized
    for averager in _unreduced - ended:
        averager.count_unreduced_pass()
    _reached.difference_update(ended)
    _unreduced.clear()
    _unfinalized.clear()
    _exchange([averager for averager in _in_common_order(ended) if averager.count_pass()], "after backward")
    for steps in filter(None, (averager.synchronizer.model_steps for averager in _in_common_order(ended))):
        steps.after_backward()


def _in_common_order(averagers: Iterable[Averager]) -> list[Averager]:
    return sorted(averagers, key=lambda averager: averager.table.serial)


def _exchange(due: Iterable[Averager], when: str) -> None:
    # In one order on every rank, and each stage for all, so that no optimizer waits on what another holds back.
    due, beside = _in_common_order(due), [0] * SLOTS
    # The vote keeps each slot's highest number, so that one goes first where two wrappers want the same slot.
    for averager in sorted(due, key=lambda averager: -averager.next_exchange())[:SLOTS]:
        slots = ((averager.table.number + offset) % SLOTS for offset in range(SLOTS))
        beside[next(slot for slot in slots if not beside[slot])] = averager.next_exchange()
    occasion = when, [(averager.table.prefix, bool(averager.outbox.sent)) for averager in due]
    for averager in due:
        _awaited.discard(averager)
        averager.begin_exchange(beside, occasion)
    for averager in (averager for averager in due if not averager.roll_call):
        averager.send_own(is_common_point=False)
    if waiting := [(averager, averager.roll_call) for averager in due if averager.roll_call]:
        is_common_point = are_complete([call for _, call in waiting])
        for averager, _ in waiting:
            averager.send_own(is_common_point)
    for finish in [functools.partial(averager.on_sent, averager.finish_sending()) for averager in due]:
        finish()
    _note_awaited({exchange for averager in due for exchange in averager.awaited})


def synchronize(averager: Averager) -> None:
    """Exchanges what backward has not: too few passes, or gradients that were set by hand."""
    if not averager.is_synchronized:
        exchange_now(averager)


def exchange_now(averager: Averager) -> None:
    if _compat.backward_pass_number() == -1:
        _notice_failure()
        _reached.discard(averager)
    averager.use_all_gradients()
    _exchange([averager], "on demand")


def _note_awaited(exchanges: set[int]) -> None:
    """Other ranks are waiting in those."""
    averagers = [wrapper.averager for wrapper in sessions.current().wrappers.values()]
    _awaited.update(averager for averager in averagers if averager and averager.next_exchange() in exchanges)


def exchange_what_others_await() -> None:
    """Before this rank waits for those that are still in backward."""
    while due := list(_awaited):
        for averager in due:
            averager.use_all_gradients()
        _exchange(due, "for the others")


_backward_end = BackwardEnd(_on_end)
