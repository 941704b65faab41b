"""Horovod's gathers."""

import pickle
from typing import Any

import torch

from psrt.torch._c10d.collectives import Group
from psrt.torch._runtime import sessions


def allgather_object(obj: Any, name: str | None = None) -> list[Any]:
    """Every rank's object, pickled, in rank order."""
    session = sessions.current()
    return gather_objects(Group.everyone(session.engine), name or session.next_name("unnamed allgather"), obj)


def gather_objects(group: Group, name: str, own: Any) -> list[Any]:
    joined, counts = group.gather_uneven(name, torch.frombuffer(bytearray(pickle.dumps(own)), dtype=torch.uint8))
    return [pickle.loads(part.numpy()) if len(part) else None for part in joined.split(counts)]
