"""Training whose workers come and go. docs/elasticity.md shows a whole loop."""

import collections
import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from psrt.errors import PeerLostError, PsrtError, SetupError
from psrt.log import logger
from psrt.protocol.pace_messages import REGROUPING
from psrt.torch._adapters.ddp import refuse_newcomer
from psrt.torch._adapters.paced_optimizer import Paced
from psrt.torch._c10d import lifecycle
from psrt.torch._c10d.broadcasts import copy_object, start_copy
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.gathers import allgather_object
from psrt.torch._elastic import models, notice, wrappers
from psrt.torch._elastic.sampler import Sampler
from psrt.torch._paces import welcome
from psrt.torch._paces.local_steps import LocalStepsPacer
from psrt.torch._paces.outer_weights import own_part
from psrt.torch._runtime import residents, sessions
from psrt.torch._synchronizer.synchronizer import Synchronizer
from psrt.torch.parallel import DistributedDataParallel

__all__ = ["Sampler", "State", "leave_soon", "machine_mesh"]

Batch = TypeVar("Batch")


def machine_mesh(device_type: str) -> DeviceMesh:
    """This machine's ranks, for `fully_shard`. They become torch's default group, which outlives other machines."""
    session = sessions.start()
    lifecycle.drop_default_group()
    if dist.is_initialized():
        raise SetupError(
            "machine_mesh() makes torch's default process group, so call it in place of init_process_group"
        )
    backend, store = dist.get_default_backend_for_device(device_type), residents.machine_store(session.engine, "mesh")
    dist.init_process_group(backend, store=store, rank=session.local_rank, world_size=session.local_size)
    return init_device_mesh(device_type, (session.local_size,), mesh_dim_names=("shard",))


def leave_soon() -> None:
    """As on SIGTERM, this machine leaves the job at the next step boundary, where `sync()` raises SystemExit."""
    engine = sessions.current().engine
    if not (engine.config.min_workers and engine.config.uses_servers):
        raise SetupError("only a job of several machines with PSRT_MIN_WORKERS can go on without one of them")
    engine.must_leave = True


class _Place(NamedTuple):
    """What each rank tells the others at a boundary."""

    has_synced: bool
    is_newcomer: bool
    shards: list[str]
    clocks: list[int]  # of the runs of local steps that it is in
    dealt: dict[str, tuple[int, int]]  # each sampler's epoch and position
    marks: models.Marks


class State:
    """What a newcomer needs, as attributes: anything with `state_dict()`, and plain values such as a step count."""

    def __init__(self, **members: Any) -> None:
        if reserved := [name for name in members if name.startswith("_") or hasattr(State, name)]:
            raise ValueError(f"{reserved[0]!r} cannot name a member of a State")
        lifecycle.init()
        if (config := sessions.current().engine.config).min_workers and config.uses_servers:
            notice.leave_on_sigterm()
        self._is_newcomer = self._has_synced = False
        self._generation, self._batches_to_skip = -1, 0
        vars(self).update(members)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this State has no member {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value

    def _members(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: value.state_dict() if hasattr(value, "state_dict") else value
            for name, value in self._members().items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, saved in state.items():
            if hasattr(vars(self).get(name), "load_state_dict"):
                vars(self)[name].load_state_dict(saved)
            else:
                vars(self)[name] = saved

    def sync(self) -> bool:
        """Every rank calls it before each step. Returns True the first time, and when ranks or their number changed.

        Here the dead give up their ranks, and newcomers get theirs and a copy of rank 0's state. In a run of local
        steps it waits for the other ranks only when there is such a change to make.
        """
        session = sessions.current()
        for owner in session.running_paces:
            if not owner.local_steps:
                owner.check_between_runs("sync()")
        if session.engine.size > 1 and not self._has_synced:
            for owner in _running():
                owner.finish()
        if session.engine.waitlisted or not ((pacers := _pacers()) and self._has_synced):
            return self._meet()
        for pacer in pacers:
            pacer.may_regroup = True
        if any(pacer.in_lockstep for pacer in pacers) or not any(pacer.is_regroup_due for pacer in pacers):
            return False
        with contextlib.ExitStack() as pause:
            for pacer in pacers:
                pause.enter_context(pacer.driver.held())
                pacer.is_regroup_due = False
                pacer.driver.begin_rest(REGROUPING)
            have_met = [pacer.end_pause() for pacer in pacers]
            return all(have_met) and self._meet()

    def _meet(self) -> bool:
        engine = sessions.current().engine
        if engine.waitlisted:  # for the first time, or after it suspended alone
            self._check_admissible()
            self._is_newcomer, self._has_synced = True, False
            for owner, pacer in zip(_running(), _pacers(), strict=True):
                pacer.stop()
                owner.leave_run()
        regrouped = _cross_boundary()
        if engine.generation == self._generation:
            return False
        while True:
            if regrouped:
                lifecycle.follow_regrouping()
            go_on = None
            try:
                go_on = self._share()
            except PeerLostError:
                if engine.failed:
                    raise
            if not (regrouped := _cross_boundary()):  # nobody died meanwhile, so all have the state
                break
        self._generation = engine.generation
        for owner, pacer in zip(_running(), _pacers(), strict=True):
            owner.enter_run()
            pacer.prepare()
        if go_on:
            go_on()
        for member in self._members().values():
            if isinstance(member, torch.nn.parallel.DistributedDataParallel):
                member.require_forward_param_sync = True  # as it is on a newcomer
        return True

    def _check_admissible(self) -> None:
        modules = (member for member in self._members().values() if isinstance(member, torch.nn.Module))
        for module in itertools.chain.from_iterable(module.modules() for module in modules):
            is_ddp = isinstance(module, torch.nn.parallel.DistributedDataParallel)
            if is_ddp and not isinstance(module, DistributedDataParallel):
                raise refuse_newcomer()

    def _samplers(self) -> dict[str, Sampler]:
        return {name: member for name, member in self._members().items() if isinstance(member, Sampler)}

    def _share(self) -> Callable[[], None] | None:
        """In a run of local steps it returns the rest, which the others need not wait for."""
        session = sessions.current()
        engine = session.engine
        if any(owner.table.shard for owner in session.wrappers.values()):
            gc.collect()  # or a dropped model would count on some ranks only
        # A shard comes from a rank that holds it.
        shards = sorted({s.table.shard + s.table.group.series for s in session.wrappers.values() if s.table.shard})
        clocks = [pacer.driver.rounds.clock for pacer in _pacers()] if self._has_synced else []
        dealt = {name: (sampler.epoch, sampler.position) for name, sampler in self._samplers().items()}
        marks = {} if self._has_synced or engine.size == 1 else models.marks_of(self._members())
        own = _Place(self._has_synced, self._is_newcomer, shards, clocks, dealt, marks)
        places: list[_Place] = allgather_object(own, "sync()")
        first = next((place for place in places if place.has_synced), places[0])
        if first.is_newcomer and not first.has_synced:
            raise PsrtError("every worker that had the training state has died: restart from a checkpoint")
        if self._has_synced:
            growth = len(places) / sum(place.has_synced for place in places)
            for owner in list(session.wrappers.values()):
                owner.after_growing(growth)
        if clocks:
            self._catch_up([place for place in places if place.has_synced])
        alike = {rank: place for rank, place in enumerate(places) if place.shards == shards}
        if (root := next((r for r, place in alike.items() if place.has_synced == first.has_synced), None)) is None:
            raise SetupError(
                f"the replicas are sharded differently: this rank holds {', '.join(shards) or 'a whole model'}, which "
                "no worker of the job does. Give every machine the same number of ranks, and the same model"
            )
        lacking = {rank: place.marks for rank, place in alike.items() if not place.has_synced and rank != root}
        group = Group(engine, tuple(sorted({root, *lacking})))
        if engine.rank in group.members and lacking:
            if first.clocks:
                return self._share_position(group, root, list(lacking.values()))
            self._share_all(group, root, list(lacking.values()))
        self._has_synced = True
        return None

    def _catch_up(self, places: list["_Place"]) -> None:
        """Out of lockstep ranks have come differently far, and dealing starts again after the furthest."""
        for index, pacer in enumerate(_pacers()):
            pacer.driver.rounds.clock, pacer.missed_steps = max(place.clocks[index] for place in places), 0
        for name, sampler in self._samplers().items():
            sampler.epoch, sampler.position = max(place.dealt.get(name, (0, 0)) for place in places)
        self._batches_to_skip = 0

    def _share_all(self, group: Group, root: int, marks: list[models.Marks]) -> None:
        held = _settled()

        def of_root() -> tuple[dict[str, Any], dict[str, Any]]:
            models.leave_out(state := self.state_dict(), self._members(), marks, ())
            return state, {prefix: wrappers.kept_by(owner, True) for prefix, owner in held.items()}

        parameters = (parameter for owner in held.values() for parameter in owner.table.names)
        members, kept = copy_object(of_root, group, root, f"sync() for {group.tag}", parameters)
        if group.engine.rank != root:
            models.fill_in(members, self._members())
            self.load_state_dict(members)
            for prefix in kept.keys() & held.keys() if self._is_newcomer else ():
                wrappers.adopt(held[prefix], kept[prefix])

    def _share_position(self, group: Group, root: int, marks: list[models.Marks]) -> Callable[[], None]:
        held = _settled()

        def of_root() -> tuple[dict[str, Any], dict[str, Any]]:
            positions = {pacer.table.prefix: welcome.position_of(pacer) for pacer in _pacers()}
            return positions, {prefix: wrappers.kept_by(g, prefix not in positions) for prefix, g in held.items()}

        parameters = [parameter for owner in held.values() for parameter in owner.table.names]
        positions, kept = copy_object(of_root, group, root, f"sync() for {group.tag}", parameters)

        def go_on() -> None:
            if group.engine.rank != root:
                for prefix in kept.keys() & held.keys():
                    wrappers.adopt(held[prefix], kept[prefix])
                for prefix, position in positions.items():
                    welcome.take_position(held[prefix].pacer if prefix in held else None, position)
                    held[prefix].enter_run()
                    held[prefix].loaded = None
            self._share_weights(group, root, marks, parameters)

        return go_on

    def _share_weights(self, group: Group, root: int, marks: list[models.Marks], own: list[torch.Tensor]) -> None:
        pacers = _pacers()
        paced = [optimizer for pacer in pacers for optimizer in pacer.alive_optimizers()]

        def of_root() -> tuple[dict[str, Any], list[dict[str, Any]]]:
            members = {name: m for name, m in self._members().items() if not any(m is each for each in paced)}
            state = {name: m.state_dict() if hasattr(m, "state_dict") else m for name, m in members.items()}
            models.leave_out(
                state, members, marks, {own_part(p).data_ptr() for pacer in pacers for p in pacer.parameters}
            )
            return state, list(map(welcome.weights_of, pacers))

        try:
            copy = start_copy(of_root, group, root, f"sync() for {group.tag} (weights)", own, in_background=True)
        except PeerLostError:
            if group.engine.failed or group.engine.rank != root:
                raise
            return
        if group.engine.rank != root:
            members, weights = copy.wait()
            models.fill_in(members, self._members())
            self.load_state_dict(members)
            for pacer, its_weights in zip(pacers, weights, strict=True):
                welcome.take_weights(pacer, its_weights)
            self._has_synced = True

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """The rest of an epoch, with `sync()` before each batch. The loader draws from this State's `Sampler`."""
        samplers = list(self._samplers().values())
        if len(samplers) != 1:
            raise ValueError(f"batches() needs a State with one elastic.Sampler, not {len(samplers)}")
        if any(
            isinstance(member, Paced)
            and not member._synchronizer.local_steps
            and member._synchronizer.table.engine.has_scheduler
            for member in self._members().values()
        ):
            raise SetupError(
                "batches() keeps all ranks in lockstep, which FirstK and Async leave: "
                "call finish() and then sync() where newcomers may enter"
            )
        sampler, remaining = samplers[0], None
        while True:
            self._skip_missed(sampler, remaining)
            epoch = sampler.epoch if self._has_synced and _running() else None
            if self.sync() or remaining is None:
                if epoch not in (None, sampler.epoch):  # the others had begun the next one
                    return
                self._skip_missed(sampler, None)
                remaining = iter(loader)  # what the old one had fetched ahead was dealt for other ranks
            if not len(sampler):
                sampler.epoch, sampler.position = sampler.epoch + 1, 0
                return
            try:
                batch = next(remaining)
            except (RuntimeError, OSError, EOFError):
                if not sessions.current().engine.must_leave:
                    raise
                batch = next(remaining := iter(loader))  # SIGTERM has ended the loader's processes too
            sampler.position += lifecycle.size() * sampler.batch_size
            yield batch

    def _skip_missed(self, sampler: Sampler, remaining: Iterator[Any] | None) -> None:
        """A rank that the job has left behind drops the batches of the steps that it missed."""
        for owner, pacer in zip(_running()[:1], _pacers(), strict=False):
            self._batches_to_skip += pacer.missed_steps * owner.averager.passes_per_step
            pacer.missed_steps = 0
        count = min(self._batches_to_skip, len(sampler))
        self._batches_to_skip -= count
        sampler.position += count * lifecycle.size() * sampler.batch_size
        collections.deque(itertools.islice(remaining or (), count), maxlen=0)


def _cross_boundary() -> bool:
    engine = sessions.current().engine
    regrouped = engine.sync()
    if engine.has_left:
        logger.warning("this worker has left the job at a step boundary, as its machine was told to")
        raise SystemExit(notice.EXIT_CODE)
    return regrouped


def _settled() -> dict[str, Synchronizer]:
    for owner in (held := dict(sessions.current().wrappers)).values():
        owner.lockstep.settle()
    return held


def _running() -> list[Synchronizer]:
    """Those that are in a run of local steps, in the order that all ranks share."""
    running = (owner for owner in sessions.current().running_paces if owner.local_steps)
    return sorted(running, key=lambda owner: owner.table.holders_prefix)


def _pacers() -> list[LocalStepsPacer]:
    return [owner.local_steps for owner in _running() if owner.local_steps]
