"""Adapters report a model's events here, and this decides what is sent, and when."""

import enum
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from psrt.compression.rules import parse_rules
from psrt.errors import PsrtError, SetupError
from psrt.torch._c10d.handle import Handle
from psrt.torch._lockstep.exchange import Lockstep, Source
from psrt.torch._paces.inner_state import learning_rates
from psrt.torch._paces.local_steps import TRIAL, LocalStepsPacer
from psrt.torch._paces.pacer import Pacer
from psrt.torch._replica import codec_state
from psrt.torch._replica.loaded_state import agreed_state
from psrt.torch._replica.residuals import spread_residuals, take_from_servers
from psrt.torch._replica.table import Table
from psrt.torch._runtime import sessions
from psrt.torch._tuning.auto import Auto

# By parameter id: who averages it. Two that did so at once would read each other's half-written results.
_owners: "weakref.WeakValueDictionary[int, Synchronizer]" = weakref.WeakValueDictionary()


def owner_of(parameter: torch.Tensor) -> "Synchronizer | None":
    owner = _owners.get(id(parameter))
    return None if owner is None or owner.source.is_dropped() else owner


def disown(parameter: torch.Tensor) -> None:
    _owners.pop(id(parameter), None)


def belongs_to_model(parameter: torch.Tensor) -> bool:
    return (owner := owner_of(parameter)) is not None and owner.table.is_model


class Route(enum.Enum):
    """Of a backward pass's gradients."""

    SERVERS = enum.auto()
    STOCK = enum.auto()  # the script's own all-reduce
    MACHINE = enum.auto()  # they stay there, since a pace is in charge


class Synchronizer:
    def __init__(self, table: Table, source: Source, pacer: Pacer[Any] | None) -> None:
        self.table, self.source, self.pacer, self._session = table, source, pacer, sessions.current()
        self.lockstep = Lockstep(table, source, self)
        self._session.wrappers[table.prefix], self._session.has_wrapped = self, True
        self.auto: Auto | None = None
        self.averager: Any = None  # if gradients arrive one parameter at a time
        self.model_steps: Any = None  # if the script's optimizers know nothing of the pace
        self.before_steps: list[Callable[[Synchronizer], None]] = []
        self.after_steps: list[Callable[[Synchronizer], None]] = []
        self.loaded: Mapping[str, Any] | None = None  # codec state from a state_dict, which other ranks may lack
        self.is_running = self._is_absent = False
        self.generation = 0  # in which the run is
        self._ballot: tuple[Handle[list[int]], int] | None = None

    def claim(self, parameters: Iterable[torch.Tensor]) -> None:
        _owners.update((id(parameter), self) for parameter in parameters)

    def owns(self, parameter: torch.Tensor) -> bool:
        return owner_of(parameter) is self

    @property
    def local_steps(self) -> LocalStepsPacer | None:
        return self.pacer if isinstance(self.pacer, LocalStepsPacer) else None

    @property
    def in_lockstep(self) -> bool:
        return self.pacer is None or self.pacer.in_lockstep

    def route(self) -> Route:
        if self.in_lockstep and not self.lockstep.goes_by_stock():
            return Route.SERVERS
        self.lockstep.noise.forget()
        return Route.STOCK if self.in_lockstep else Route.MACHINE

    def settle(self) -> Table:
        """Returns once nothing is under way."""
        self.check_between_runs("using the codecs' state")
        if self.averager:
            self.averager.before_sending()
        if self.pacer:
            self.pacer.settle()
        return self.lockstep.settle()

    def check_between_runs(self, what: str) -> None:
        if self.is_running and self.pacer and self.pacer.has_free_rounds:
            raise PsrtError(f"rounds go on between this rank's steps: call finish() on every rank before {what}")

    # Lockstep

    @property
    def watcher(self) -> Auto | None:
        return None if self.source.stock and self.source.stock.is_final else self.auto

    def before_exchange(self) -> None:
        for callback in self.before_steps:
            callback(self)
        self._take_loaded()
        if self.source.stock and self.source.stock.is_chosen and self.table.choice.rules.text != "none":
            # A checkpoint has brought its plan. Only an exact step pays all of its residuals.
            self.lockstep.switch(self.table.choice._replace(rules=parse_rules("none")))
        elif self.watcher:
            self.watcher.before_exchange()

    def after_exchange(self) -> None:
        self.table.engine.count_step()
        for callback in self.after_steps:
            callback(self)
        if self.watcher:
            self.watcher.after_exchange()

    def _take_loaded(self) -> None:
        state, self.loaded, table = self.loaded, None, self.table
        if table.may_have_state:
            state = agreed_state(
                table, state, is_first=not (self.lockstep.has_stepped or (self.pacer and self.pacer.runs))
            )
        if state:
            try:
                self.load_codecs(state)
            except SetupError as error:
                table.log(f"the codecs' state in the loaded state_dict is unused: {error}")

    def load_codecs(self, state: Mapping[str, Any]) -> None:
        codec_state.restore(self.lockstep.settle(), state)
        self.lockstep.may_owe |= self.table.has_residuals

    def open_ballot(self) -> None:
        """With each of an averager's exchanges. Under a pace, ranks may do what lockstep cannot follow."""
        if pacer := self.local_steps:
            mark = zlib.crc32(repr(learning_rates(pacer.alive_optimizers())).encode())
            votes = [self._is_absent, not self._is_absent, pacer.wants_regrouping, mark]
            self._ballot = self.table.holders.vote(f"{self.table.holders_prefix}/(in lockstep)", votes, "sum"), mark

    def close_ballot(self) -> None:
        """Once the means are the gradients."""
        if self._ballot:
            (handle, mark), self._ballot = self._ballot, None
            absent, present, wishes, marks = handle.wait()
            for parameter in self.table.names if absent and present else ():
                if parameter.grad is not None:
                    parameter.grad.mul_((absent + present) / present)
            if absent or wishes or marks != mark * (absent + present):
                self.leave_lockstep()

    def leave_lockstep(self) -> None:
        if pacer := self.local_steps:
            self.lockstep.settle()
            self.lockstep.earlier_passes.after_exchange(was_lossy=False)
            pacer.leave_lockstep()

    def stand_aside(self) -> None:
        """In place of a step that the others may be taking in lockstep. Their next ones are local."""
        if self.in_lockstep and self.averager:
            own, self._is_absent = {parameter: parameter.grad for parameter in self.table.names}, True
            try:
                for parameter in own:
                    parameter.grad = None
                self.averager.stand_aside()
            finally:
                self._is_absent = False
                for parameter, gradient in own.items():
                    parameter.grad = gradient
            self.leave_lockstep()

    # A pace

    def start(self) -> None:
        """Before a step. The first of a run waits for every rank."""
        pacer, engine, trained = self.pacer, self.table.engine, self.table.trained()
        assert pacer is not None
        if self.model_steps:
            trained = self.model_steps.parameters
        if engine.waitlisted:
            raise PsrtError("a newcomer must enter the job before its first step: call elastic.State(...).sync()")
        if not self.is_running:
            with self.lockstep.changing():
                self._take_loaded()
                pacer.start(trained)
            self.enter_run()
        elif self.generation != engine.generation:
            raise PsrtError("the ranks were numbered afresh between steps: call finish() on every rank before sync()")
        elif not set(trained) <= set(pacer.parameters):
            raise PsrtError("parameters were added or unfrozen between steps: call finish() on every rank first")

    def enter_run(self) -> None:
        self.is_running, self.generation = True, self.table.engine.generation
        if not self.table.is_model:
            self._session.running_paces.add(self)

    def leave_run(self) -> None:
        self.is_running = False
        self._session.running_paces.discard(self)

    def before_local_step(self) -> None:
        for callback in () if self.in_lockstep else self.before_steps:
            callback(self)

    def after_step(self, was_taken: bool) -> None:
        assert self.pacer is not None
        if self.in_lockstep:
            return self.pacer.after_step(was_taken)
        auto = self.auto
        with self.lockstep.changing():
            auto.before_rounds() if auto else None
            self.pacer.after_step(was_taken)
            auto.after_rounds() if auto else None
        for callback in self.after_steps:
            callback(self)

    def finish(self) -> None:
        if self.pacer and not self.table.engine.waitlisted:  # a newcomer has no run to finish
            self.stand_aside()
            self.start()
            with self.lockstep.changing():
                self.lockstep.settle()
                self.pacer.finish()
            self.leave_run()

    # Changes of the members

    def on_regrouped(self) -> None:
        if (pacer := self.local_steps) and pacer.is_tuned and not self.is_running:
            pacer.planned = TRIAL  # as on a newcomer
            pacer.rewind(pacer.steps)

    def before_suspending(self) -> None:
        if not (self.is_running and self.pacer and self.pacer.has_free_rounds):
            take_from_servers(self.settle())

    def after_resuming(self, growth: float) -> None:
        """A worker that is new to the job counts from 0."""
        table = self.lockstep.settle()
        table.lineages.clear()
        self.after_growing(growth)
        for parameter, name in table.names.items():
            if name in table.engine.states:
                table.engine.states.replace(name, 0, table.snapshot(parameter))

    def after_growing(self, growth: float) -> None:
        spread_residuals(self.lockstep.settle(), growth)
