"""Copying one rank's state to all."""

import io
import operator
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from psrt.torch._c10d.collectives import Group
from psrt.torch._runtime import sessions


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


def broadcast_parameters(params: Mapping[str, Any] | Iterable[Any], root_rank: int, prefix: str = "Parameter.") -> None:
    """Overwrites tensors with the root's, all in one exchange.

    `params` is a `state_dict()`, or any iterable of tensors or of (name, tensor) pairs.
    """
    group, root = _everyone_and(root_rank)
    if isinstance(params, torch.Tensor):
        params = [params]
    if not isinstance(params, Iterable):
        raise TypeError(f"params must be a state_dict(), tensors, or (name, tensor) pairs, not {type(params).__name__}")
    plans = []
    for index, entry in enumerate(params.items() if isinstance(params, Mapping) else params):
        name, tensor = entry if isinstance(entry, tuple | list) else (index, entry)
        # A state_dict may also hold a module's extra state, which cannot be overwritten in place.
        if isinstance(tensor, torch.Tensor) or not isinstance(params, Mapping):
            plans.append(group.broadcast(f"{prefix}{name}", tensor, root))
    group.start(plans, None).wait()


class _Shell(pickle.Pickler):
    """Pickles an object around its dense tensors, which travel beside it without another copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is not torch.Tensor or obj.layout != torch.strided or obj.is_quantized or obj.is_meta:
            return None
        self.tensors.setdefault(id(obj), obj)
        return id(obj), obj.shape, obj.dtype, obj.device.type, obj.requires_grad


class _Filling(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_load(self, pid: Any) -> torch.Tensor:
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


def copy_object(make: Callable[[], Any], group: Group, root: int, name: str) -> Any:
    """What `make` returns on the root."""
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

    filling = _Filling(io.BytesIO(_broadcast_bytes(pickled, group, root, name)))
    result, tensors = (made[0], shell.tensors) if made else (filling.load(), filling.tensors)
    group.start([group.broadcast(f"{name}{i}", tensor, root) for i, tensor in enumerate(tensors.values())], None).wait()
    return result


def broadcast_optimizer_state(optimizer: torch.optim.Optimizer, root_rank: int, prefix: str = "Parameter.") -> None:
    """Gives the optimizer the root's state and hyperparameters, whatever it had. Takes no step."""
    group, root = _everyone_and(root_rank)
    state = copy_object(optimizer.state_dict, group, root, f"{prefix}(optimizer state)")
    if group.engine.rank != root:
        optimizer.load_state_dict(state)
