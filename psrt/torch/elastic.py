"""Training whose workers come and go. docs/elasticity.md shows a whole loop."""

import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from psrt.errors import PeerLostError, PsrtError, SetupError
from psrt.torch import _compat
from psrt.torch._c10d.broadcasts import copy_object
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.gathers import allgather_object
from psrt.torch._codecs import saved_state
from psrt.torch._codecs.choice import rules_by_name
from psrt.torch._ddp.hook import refuse_newcomer
from psrt.torch._gradients.gradients import Gradients
from psrt.torch._optim.averager import in_layout_of
from psrt.torch._relaxed.paced_optimizer import Paced
from psrt.torch._runtime import lifecycle, residents, sessions
from psrt.torch.parallel import DistributedDataParallel

__all__ = ["Sampler", "State", "machine_mesh"]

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


class Sampler(torch.utils.data.Sampler[list[int]]):
    """A DataLoader's `batch_sampler`. It deals out what is left of the epoch among the present ranks.

    `batch_size` is each rank's. An epoch's last samples are dropped if they are fewer than the ranks.
    """

    def __init__(self, length: int, batch_size: int, shuffle: bool = True, seed: int = 0) -> None:
        if length < 0 or batch_size < 1:
            raise ValueError(f"a sampler needs a length from 0 and a batch size from 1, not {length} and {batch_size}")
        self.length, self.batch_size, self.shuffle, self.seed = length, batch_size, shuffle, seed
        self.epoch = self.position = 0

    def _starts(self) -> range:
        size = lifecycle.size()
        return range(self.position, self.length - size + 1, size * self.batch_size)

    def __len__(self) -> int:
        return len(self._starts())

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(hash((self.seed, self.epoch)))
        order = (
            torch.randperm(self.length, generator=generator, device="cpu")
            if self.shuffle
            else torch.arange(self.length)
        )
        starts, rank, size = self._starts(), lifecycle.rank(), lifecycle.size()
        return (order[start : start + starts.step][rank::size].tolist() for start in starts)

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.epoch, self.position = state["epoch"], state["position"]


class State:
    """What a newcomer needs, as attributes: anything with `state_dict()`, and plain values such as a step count."""

    def __init__(self, **members: Any) -> None:
        if reserved := [name for name in members if name.startswith("_") or hasattr(State, name)]:
            raise ValueError(f"{reserved[0]!r} cannot name a member of a State")
        lifecycle.init()
        self._is_newcomer = self._has_synced = False
        self._generation = -1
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

        Here the dead give up their ranks, and newcomers get theirs and a copy of rank 0's state.
        """
        engine = sessions.current().engine
        for paced in sessions.current().running_paces:
            paced._check_between_runs("sync()")
        if engine.waitlisted:  # for the first time, or after it suspended alone
            self._check_admissible()
            self._is_newcomer, self._has_synced = True, False
        regrouped = engine.sync()
        if engine.generation == self._generation:
            return False
        while True:
            if regrouped:
                lifecycle.follow_regrouping()
            try:
                self._share()
            except PeerLostError:
                if engine.failed:
                    raise
            if not (regrouped := engine.sync()):  # nobody died meanwhile, so all have the state
                break
        self._generation = engine.generation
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

    def _share(self) -> None:
        session = sessions.current()
        engine = session.engine
        if any(gradients.shard for gradients in session.wrappers.values()):
            gc.collect()  # or a dropped model would count on some ranks only
        # A shard comes from a rank that holds it.
        own = sorted({g.shard + g.group.series for g in session.wrappers.values() if g.shard})
        places = allgather_object((self._has_synced, self._is_newcomer, own), "sync()")
        first = next((rank for rank, (synced, *_) in enumerate(places) if synced), 0)
        if places[first][:2] == (False, True):
            raise PsrtError("every worker that had the training state has died: restart from a checkpoint")
        sources = (
            rank for rank, (synced, _, place) in enumerate(places) if place == own and synced == places[first][0]
        )
        if (root := next(sources, None)) is None:
            raise SetupError(
                f"the replicas are sharded differently: this rank holds {', '.join(own) or 'a whole model'}, which no "
                "worker of the job does. Give every machine the same number of ranks, and the same model"
            )
        lacking = (rank for rank, (synced, _, place) in enumerate(places) if not synced and place == own)
        group = Group(engine, tuple(sorted({root, *lacking})))
        if engine.rank in group.members and len(group.members) > 1:
            wrappers = {prefix: gradients.settled() for prefix, gradients in session.wrappers.items()}

            def of_root() -> tuple[dict[str, Any], dict[str, Any]]:
                return self.state_dict(), {prefix: _kept_by(gradients) for prefix, gradients in wrappers.items()}

            parameters = (parameter for gradients in wrappers.values() for parameter in gradients.names)
            members, kept = copy_object(of_root, group, root, f"sync() for {group.tag}", parameters)
            if engine.rank != root:
                self.load_state_dict(members)
                for prefix in kept.keys() & wrappers.keys() if self._is_newcomer else ():
                    _adopt(wrappers[prefix], kept[prefix])
        self._has_synced = True

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """The rest of an epoch, with `sync()` before each batch. The loader draws from this State's `Sampler`."""
        samplers = [member for member in self._members().values() if isinstance(member, Sampler)]
        if len(samplers) != 1:
            raise ValueError(f"batches() needs a State with one elastic.Sampler, not {len(samplers)}")
        if any(isinstance(member, Paced) and member._has_free_rounds for member in self._members().values()):
            raise SetupError(
                "batches() keeps all ranks in lockstep, which FirstK and Async leave: "
                "call finish() and then sync() where newcomers may enter"
            )
        sampler, remaining = samplers[0], None
        while True:
            if self.sync() or remaining is None:
                remaining = iter(loader)  # what the old one had fetched ahead was dealt for other ranks
            if not len(sampler):
                sampler.epoch, sampler.position = sampler.epoch + 1, 0
                return
            batch = next(remaining)
            sampler.position += lifecycle.size() * sampler.batch_size
            yield batch


def _kept_by(gradients: Gradients) -> dict[str, Any]:
    """With the gradients so far, since a newcomer may arrive between the backward passes of one step."""
    named = {gradients.own_name(parameter): parameter for parameter in gradients.names}
    return {
        "codecs": saved_state.save(gradients, own_machine_only=True),
        "lineages": {name: gradients.lineages[parameter] for name, parameter in named.items()},
        "gradients": {name: p.grad if p.grad is None else _compat.local_part(p.grad) for name, p in named.items()},
        "accumulation": gradients.accumulation and gradients.accumulation.state_dict(),
    }


def _adopt(gradients: Gradients, kept: dict[str, Any]) -> None:
    """The others may have changed their codecs since the start."""
    codecs = {name: entry["codec"] for name, entry in kept["codecs"]["tensors"].items()}
    gradients.use(gradients.choice._replace(rules=rules_by_name(codecs)))
    saved_state.load(gradients, kept["codecs"])
    for parameter in gradients.names:
        name = gradients.own_name(parameter)
        gradients.lineages[parameter], so_far = kept["lineages"][name], kept["gradients"][name]
        parameter.grad = None if so_far is None else in_layout_of(parameter, so_far.to(parameter.device))
    if gradients.accumulation and kept["accumulation"]:
        gradients.accumulation.load_state_dict(kept["accumulation"])
