"""The scheduler's state as bytes, for a standby. Only its own classes can be named, and none of their code runs."""

import collections
import sys
from typing import Any

import msgpack

from psrt.errors import ProtocolError, PsrtError

_PACKAGES = "psrt.consensus.", "psrt.scheduler.", "psrt.sync.", "psrt.protocol.", "psrt.errors"
_SCALARS = bool, int, float, str, bytes, type(None)
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, list, set)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.Counter)}


def dump(state: object) -> bytes:
    """A list of nodes, each of which refers to earlier ones by `[number]`. What was shared stays shared."""
    nodes: list[list[Any]] = []
    _refer(state, nodes, {})
    return bytes(msgpack.packb(nodes, unicode_errors="backslashreplace"))


def _refer(value: Any, nodes: list[list[Any]], numbers: dict[int, int]) -> Any:
    if type(value) in _SCALARS:
        return value
    if id(value) not in numbers:
        kind = type(value)
        name = f"{kind.__module__}:{kind.__name__}" if kind.__module__.startswith("psrt.") else kind.__name__
        nodes.append([name, *(_refer(part, nodes, numbers) for part in _parts(value))])
        numbers[id(value)] = len(nodes) - 1
    return [numbers[id(value)]]


def _parts(value: Any) -> list[Any]:
    if isinstance(value, collections.deque):
        return [value.maxlen, *value]
    if isinstance(value, tuple | list | set):
        return list(value)
    if isinstance(value, PsrtError):
        return [str(value)]
    return [part for item in (value if isinstance(value, dict) else vars(value)).items() for part in item]


def load(packed: bytes) -> Any:
    built: list[Any] = []
    try:
        for name, *parts in msgpack.unpackb(packed):
            built.append(_build(name, [built[part[0]] if isinstance(part, list) else part for part in parts]))
        return built[-1]
    except (ValueError, TypeError, LookupError, AttributeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"the scheduler's snapshot is malformed ({error!r:.200})") from None


def _build(name: str, parts: list[Any]) -> Any:
    if name == "deque":
        return collections.deque(parts[1:], parts[0])
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](parts)
    if name in _MAPPINGS:
        return _MAPPINGS[name](_pairs(parts))
    module, _, class_name = name.partition(":")
    kind = getattr(sys.modules[module], class_name)
    if not (isinstance(kind, type) and kind.__module__.startswith(_PACKAGES)):
        raise TypeError(f"{name} is no class of the scheduler's")
    if issubclass(kind, tuple | PsrtError):
        return kind(*parts)
    instance: object = object.__new__(kind)
    vars(instance).update(_pairs(parts))
    return instance


def _pairs(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))
