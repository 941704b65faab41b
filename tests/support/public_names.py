"""Prints psrt's public names with their signatures, as JSON."""

import importlib
import inspect
import json

MODULES = ["psrt", "psrt.codecs", "psrt.errors", "psrt.objects", "psrt.torch"]
MODULES += [f"psrt.torch.{name}" for name in ("compression", "cross_barrier", "elastic", "ops", "parallel")]


def is_psrts(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] == "psrt"


def parameters_of(function):
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}") for p in listed]


def public_names():
    found = {}
    for module in map(importlib.import_module, MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if not name.startswith("_")]):
            found[f"{module.__name__}.{name}"] = parameters_of(value := getattr(module, name))
            for owner in filter(is_psrts, getattr(value, "__mro__", ())):
                for member in (member for member in vars(owner) if not member.startswith("_")):
                    found[f"{module.__name__}.{name}.{member}"] = parameters_of(getattr(value, member))
    from psrt import config

    return found | {f"${name}": None for name in config.VARIABLES}


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(public_names().items())) + "\n}")
