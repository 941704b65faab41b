"""Copying one rank's state to all."""

import io
import operator
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import torch

from psrt.errors import SetupError
from psrt.torch import _compat
from psrt.torch._c10d.collectives import Group
from psrt.torch._c10d.handle import Handle
from psrt.torch._c10d.replicas import find_shard
from psrt.torch._runtime import sessions

_AFTER_EVERYTHING = -(1 << 62)


class _Copying(threading.local):
    depth = 0


_copying = _Copying()


def is_copying() -> bool:
    """Whether what is being pickled goes to this job's other ranks, which have codec state of their own."""
    return _copying.depth > 0


def _everyone_and(root_rank: int) -> tuple[Group, int]:
    engine = sessions.current().engine
    root = operator.index(root_rank)
    if not 0 <= root < engine.size:
        raise ValueError(f"root_rank is {root}, but the ranks run from 0 to {engine.size - 1}")
    return Group.everyone(engine), root


def _replicas_and(root_rank: int, shards: Mapping[str, torch.Tensor]) -> tuple[Group, int]:
    """Each shard comes from the root's copy of the model."""
    everyone, root = _everyone_and(root_rank)
    if not shards or everyone.engine.waitlisted:
        return everyone, root
    replicas = find_shard(shards, needs_replicas=False).replicas
    return replicas, replicas.members[broadcast_object(replicas.position, root)]


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int, prefix: str = "Parameter.") -> None:
    """Overwrites tensors with the root's, all in one exchange.

    `params` is a `state_dict()`, or any iterable of tensors or of (name, tensor) pairs.
    """
    group, root = _everyone_and(root_rank)
    if isinstance(params, torch.Tensor):
        params = [params]
    if not isinstance(params, Iterable):
        raise TypeError(f"params must be a state_dict(), tensors, or (name, tensor) pairs, not {type(params).__name__}")
    plans, shards = [], {}
    for index, entry in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = entry if isinstance(entry, tuple | list) else (index, entry)
        if _compat.is_dtensor(tensor):
            shards[f"{prefix}{name}"] = tensor
        # A state_dict may also hold a module's extra state, which cannot be overwritten in place.
        elif isinstance(tensor, torch.Tensor) or not isinstance(params, Mapping):
            plans.append(group.broadcast(f"{prefix}{name}", tensor, root))
    replicas, holder = _replicas_and(root, shards)
    plans += [replicas.broadcast(name + replicas.series, _compat.local_part(t), holder) for name, t in shards.items()]
    group.start(plans, None).wait()


def _outline(mesh: Any) -> tuple[Any, ...]:
    """What a mesh has in common with its like on another machine."""
    return tuple(mesh.shape), mesh.mesh_dim_names


class _Shell(pickle.Pickler):
    """Pickles an object around its dense tensors, which travel beside it without another copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if isinstance(obj, torch.Tensor) and _compat.is_dtensor(obj):
            shard, local = cast(Any, obj), _compat.local_part(obj).detach()
            return None, local, _outline(shard.device_mesh), shard.placements, shard.shape, shard.stride()
        if type(obj) is not torch.Tensor or obj.layout != torch.strided or obj.is_quantized or obj.is_meta:
            return None
        self.tensors.setdefault(id(obj), obj)
        return id(obj), obj.shape, obj.dtype, obj.device.type, obj.requires_grad


class _Filling(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, own: Iterable[Any]) -> None:
        super().__init__(file)
        self._meshes = {
            _outline(tensor.device_mesh): tensor.device_mesh for tensor in own if _compat.is_dtensor(tensor)
        }
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, pid: Any) -> torch.Tensor:
        if pid[0] is None:
            _, local, outline, *layout = pid
            if outline not in self._meshes:
                raise SetupError("a sharded model's state cannot be copied before psrt has wrapped the model")
            return _compat.dtensor_of(local, self._meshes[outline], *layout)
        key, shape, dtype, device, requires_grad = pid
        if key not in self.tensors:
            self.tensors[key] = torch.empty(shape, dtype=dtype, device=device, requires_grad=requires_grad)
        return self.tensors[key]


def _broadcast_bytes(make: Callable[[], bytes], group: Group, root: int, name: str) -> bytes:
    """If the root cannot make its bytes, all ranks raise."""
    data, failure = b"", None
    if group.engine.rank == root:
        try:
            data = make()
        except Exception as error:
            data, failure = repr(error).encode(), error
    header = torch.tensor([len(data), failure is not None], device="cpu")
    group.start([group.broadcast(f"{name} (size)", header, root)], None).wait()
    received = bytearray(data or int(header[0]))
    group.start([group.broadcast(name, torch.frombuffer(received, dtype=torch.uint8), root)], None).wait()
    if header[1]:
        raise failure or pickle.PicklingError(f"rank {root} could not pickle {name!r}: {received.decode()}")
    return bytes(received)


def broadcast_object(obj: Any, root_rank: int = 0, name: str | None = None) -> Any:
    """The root's object, which travels pickled."""
    group, root = _everyone_and(root_rank)
    data = _broadcast_bytes(lambda: pickle.dumps(obj), group, root, name or sessions.current().next_name("object"))
    return obj if group.engine.rank == root else pickle.loads(data)


def copy_object(make: Callable[[], Any], group: Group, root: int, name: str, own: Iterable[torch.Tensor] = ()) -> Any:
    """What `make` returns on the root. Its shards arrive on the meshes of this rank's `own` tensors."""
    return start_copy(make, group, root, name, own, in_background=False).wait()


def start_copy(
    make: Callable[[], Any], group: Group, root: int, name: str, own: Iterable[torch.Tensor], in_background: bool
) -> Handle[Any]:
    """`in_background`, the tensors give way to all other traffic, and the root may change its own meanwhile."""
    file, made = io.BytesIO(), []
    shell = _Shell(file)

    def pickled() -> bytes:
        made.append(make())
        _copying.depth += 1
        try:
            shell.dump(made[0])
        finally:
            _copying.depth -= 1
        return file.getvalue()

    filling = _Filling(io.BytesIO(_broadcast_bytes(pickled, group, root, name)), own)
    result, tensors = (made[0], shell.tensors) if made else (filling.load(), filling.tensors)
    sent = (t.detach().to("cpu", copy=True) if made and in_background else t for t in tensors.values())
    priority = _AFTER_EVERYTHING * in_background
    return group.start([group.broadcast(f"{name}{i}", t, root, priority=priority) for i, t in enumerate(sent)], result)


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int, prefix: str = "Parameter.") -> None:
    """Gives the optimizer the root's state and hyperparameters, whatever it had. Takes no step."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    group, root = _replicas_and(root_rank, {str(i): p for i, p in enumerate(parameters) if _compat.is_dtensor(p)})
    state = copy_object(optimizer.state_dict, group, root, f"{prefix}(optimizer state){group.series}", parameters)
    if group.engine.rank != root:
        optimizer.load_state_dict(state)
