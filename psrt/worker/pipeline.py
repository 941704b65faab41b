"""An operation's way: its turn under its name, the reduction inside the machine, the servers, and back."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence

from psrt.compression.codec import DENSE
from psrt.compression.state import StateStore
from psrt.errors import PeerLostError, PsrtError
from psrt.protocol.messages import (
    CODEC_STATE,
    Barrier,
    Demand,
    Join,
    LocalOrder,
    Message,
    RoundCount,
    Settled,
    Slot,
    Staged,
    TensorSpec,
)
from psrt.protocol.topology import Topology
from psrt.worker.courier import Courier
from psrt.worker.operation import BARRIER, JOIN, Operation
from psrt.worker.resident import DeviceRounds, Seat, device_slot, devices_in
from psrt.worker.stages import has_stages, stages
from psrt.worker.staging import LocalReducer
from psrt.worker.transfer import Transfer

_NAMES_REPORTED_ON_LEAVING = 20_000
_ROUNDS_PER_OPERATION = 4  # numbers set aside for its stages


class Pipeline:
    """Has no sockets: the engine carries `staged`, `reduced`, `demands` and `for_scheduler` to where they go."""

    def __init__(self, topology: Topology, machine: int, courier: Courier | None, reducer: LocalReducer | None):
        self._topology, self._machine = topology, machine
        self._courier, self._reducer = courier, reducer
        self._device: DeviceRounds | None = None  # the first tensor on a device brings it
        self._rounds: dict[str, int] = {}  # most recently used last
        self._kept_steps: dict[str, int] = {}
        self._turns: dict[str, collections.deque[Operation]] = {}  # the first of each is under way
        self._due: collections.deque[Operation] = collections.deque()
        self._stages: dict[str, tuple[Iterator[Operation], Operation]] = {}  # with the one that is under way
        self.states = StateStore()
        self.staged: list[Staged] = []
        self.reduced: list[Settled] = []
        self.for_scheduler: list[Message] = []
        self.demands: list[Demand] | None = None  # collected while some rank has joined
        self.completed = 0

    def under_way(self) -> Iterator[Operation]:
        return (turns[0] for turns in self._turns.values())

    @property
    def idle(self) -> bool:
        return not self._turns

    def submitted(self) -> tuple[RoundCount, ...]:
        recent = itertools.islice(reversed(self._rounds.items()), _NAMES_REPORTED_ON_LEAVING)
        return tuple(itertools.starmap(RoundCount, recent))

    def submit(self, operation: Operation) -> None:
        name = operation.tensor.name
        operation.round = self._rounds.pop(name, 0)
        self._rounds[name] = operation.round + _ROUNDS_PER_OPERATION
        turns = self._turns.setdefault(name, collections.deque())
        turns.append(operation)
        if len(turns) == 1:
            self._due.append(operation)

    def start_due(self) -> bool:
        """Starts each operation whose turn has come, and says whether there was one."""
        started = bool(self._due)
        while self._due:
            self._start(self._due.popleft())
        if self._device:
            self._device.flush()
        return started

    def _members(self, operation: Operation) -> tuple[int, ...]:
        return self._topology.machines_of(operation.tensor.ranks)[self._machine]

    def _start(self, operation: Operation) -> None:
        if operation.step is None:
            operation.step = self._kept_steps.get(operation.tensor.name, 0)
        if operation.tensor in (BARRIER, JOIN) and (self._topology.size > 1 or self._courier):
            self.for_scheduler.append(Barrier(operation.round) if operation.tensor is BARRIER else Join())
            return
        self._demand(operation)
        begin = functools.partial(self._start_round, operation)
        if not operation.layout.moves_state and self._prepare_codec(operation):
            remaining = stages(operation, len(operation.tensor.ranks) or self._topology.size)
            begin = functools.partial(self._advance, operation, remaining, operation.round)
        if not operation.resident:
            return begin()
        self._device = operation.resident.rounds
        self._device.fail_job = self._on_device_failure
        one_or_all = len(self._members(operation)) in (1, len(self._topology.machines_of(())[self._machine]))
        if one_or_all and self._device.keeps(operation):
            return begin()
        self._device.move_to_host(operation, begin)

    def _on_device_failure(self, error: PsrtError) -> None:
        if self._courier or self._reducer:
            raise error
        self.fail(error)  # a job of one has no loop to end

    def _seat(self, operation: Operation) -> Seat:
        members = len(self._members(operation))
        position = self._reducer.local_rank if self._reducer and members > 1 else 0
        return Seat(position, members, self._machine, self._leaves_machine(operation))

    def _leaves_machine(self, operation: Operation) -> bool:
        ranks = operation.tensor.ranks
        shared = not ranks or len(self._topology.machines_of(ranks)) > 1 or operation.layout.moves_state
        return shared and self._courier is not None

    def _prepare_codec(self, operation: Operation) -> bool:
        """Picks the warm-up phase and the state. Returns whether the operation has stages."""
        name, step, layout = operation.tensor.name, operation.step or 0, operation.layout
        if not layout.counts_steps and name not in self.states:
            return False
        operation.layout = layout = layout.at(step) if self._leaves_machine(operation) else layout.in_phase(DENSE)
        # A residual that an earlier codec left goes out with this round.
        owes = layout.carries_floats and self.states.kept(name, step).on_host
        lengths = layout.codec.state_lengths(operation.tensor.shape, layout.phase)
        if lengths or owes or layout.codec.gain != 1 or (layout.lossy and layout.codec.stateful):
            operation.state = self.states.begin(name, step, operation.units, lengths)
            operation.checks_finite = True
        else:
            self.states.forget(name)
        return has_stages(operation)

    def _advance(self, operation: Operation, remaining: Iterator[Operation], round: int) -> None:
        name, stage = operation.tensor.name, next(remaining, None)
        if stage is None:
            del self._stages[name]
            return self._finish(operation, operation.finite)
        stage.round, self._stages[name] = round, (remaining, stage)
        self._start_round(stage)

    def _current(self, name: str) -> Operation:
        return self._stages[name][1] if name in self._stages else self._turns[name][0]

    def _start_round(self, operation: Operation) -> None:
        resident, prologue, operation.prologue = operation.resident, operation.prologue, None
        if prologue:
            prologue(functools.partial(self._start_round, operation))
        elif self._reducer and len(self._members(operation)) > 1:
            on_device = resident and device_slot(resident.rounds.identity, operation.layout.chunks)
            self._report_staged(operation, on_device or self._reducer.stage(operation))
        elif resident:
            resident.rounds.send(operation, self._seat(operation), self._carry)
        else:
            self._carry(Transfer.alone(operation))

    def _report_staged(self, operation: Operation, slot: Slot) -> None:
        self.staged.append(Staged(operation.packed, operation.step or 0, slot))

    def _finish_round(self, operation: Operation, finite: bool, whole: bool) -> None:
        name = operation.tensor.name
        if not whole:
            self._stages.pop(name, None)
            lost = PeerLostError(f"{name!r} needed a rank that has left the job; the log names it")
            return self._finish(self._turns[name][0], False, lost)
        if name not in self._stages:
            return self._finish(operation, finite)
        if epilogue := operation.epilogue:
            operation.epilogue = None
            return epilogue(lambda landed: self._finish_round(operation, finite and landed, whole))
        operation.finite = finite
        self._advance(self._turns[name][0], self._stages[name][0], operation.round + 1)

    def _carry(self, transfer: Transfer) -> None:
        if transfer.share[0] == transfer.share[1]:
            self.on_carried(transfer)
        elif self._courier and self._leaves_machine(transfer.operation):
            self._courier.submit(transfer)
        else:
            transfer.reduce_in_place()
            self.on_carried(transfer)

    def on_carried(self, transfer: Transfer) -> None:
        if resident := transfer.operation.resident:
            resident.rounds.receive(transfer, functools.partial(self._on_decoded, transfer))
        else:
            self._on_decoded(transfer)

    def _on_decoded(self, transfer: Transfer) -> None:
        operation = transfer.operation
        if len(self._members(operation)) > 1:
            self.reduced.append(Settled(operation.tensor.name, transfer.finite, transfer.whole))
        else:
            self._finish_round(operation, transfer.finite, transfer.whole)

    def on_order(self, order: LocalOrder) -> None:
        assert self._reducer is not None
        for name, finite, whole in order.gather:
            operation = self._current(name)
            gathered = functools.partial(self._finish_round, operation, finite, whole)
            if operation.resident:
                operation.resident.rounds.gather(operation, self._seat(operation), gathered)
            else:
                self._reducer.all_gather(operation)
                gathered()
        for name, slots in order.reduce:
            self._reduce(self._current(name), slots, self._reducer)
        if self._device:
            self._device.flush()

    def _reduce(self, operation: Operation, slots: Sequence[Slot], reducer: LocalReducer) -> None:
        """Ranks that cannot all work on devices meet again, in host memory."""
        members, rounds = self._members(operation), operation.resident and operation.resident.rounds
        if rounds and rounds.shares_work(slots):
            rounds.send(operation, self._seat(operation), self._carry)
        elif rounds:
            rounds.move_to_host(operation, functools.partial(self._start_round, operation))
        elif devices_in(slots):
            self._report_staged(operation, slots[members.index(reducer.local_rank)])
        else:
            self._carry(reducer.reduce_scatter(operation, members, slots))

    def release(self, meeting: TensorSpec) -> None:
        """Every rank has reached the barrier, or has joined."""
        self._finish(self._turns[meeting.name][0], True)

    def regroup(self, topology: Topology, machine: int) -> None:
        """Opens a step boundary at which the members changed. Rounds count from 0 again, as a newcomer's do."""
        # What is left of an export is for a collector that has died, or that has all it wanted.
        self._turns = {name: turns for name, turns in self._turns.items() if turns[0].tensor.label != CODEC_STATE}
        self._due.clear()
        if len(self._turns) > 1:
            raise PsrtError("another thread submitted a tensor while sync() was changing the job's members")
        self._topology, self._machine, self._rounds, self._kept_steps = topology, machine, {}, {}
        self.release(BARRIER)

    def collect_demands(self) -> None:
        self.demands = []
        for operation in self.under_way():
            if operation.step is not None and operation.tensor not in (BARRIER, JOIN):
                self._demand(operation)

    def _demand(self, operation: Operation) -> None:
        if self.demands is not None:
            self.demands.append(Demand(operation.packed, operation.round, operation.step or 0, *operation.units))

    def next_round(self, name: str) -> int:
        return self._rounds.get(name, 0)

    def _finish(self, operation: Operation, finite: bool, error: PsrtError | None = None) -> None:
        if operation.epilogue and not error:
            epilogue, operation.epilogue = operation.epilogue, None
            return epilogue(lambda landed: self._finish(operation, finite and landed))
        name = operation.tensor.name
        turns = self._turns[name]
        turns.popleft()
        if turns:
            self._due.append(turns[0])
        else:
            del self._turns[name]
        if operation.layout.counts_steps or operation.state:
            self._kept_steps[name] = (operation.step or 0) + finite
        self.completed += 1
        operation.finite = finite
        operation.finish(error)

    def fail(self, error: PsrtError) -> None:
        turns, self._turns = self._turns, {}
        for operation in itertools.chain.from_iterable(turns.values()):
            operation.finish(error)
        if self._device:
            self._device.close(failed=True)
