"""BytePS's `compression_params` and GRACE's parameter dictionaries, as spec strings."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from psrt.compression.codec import spec_of
from psrt.errors import SetupError

_BYTEPS_KEYS = ("compressor", "k", "scaling", "ef", "momentum", "seed", "partition", "normalize", "fp16")
_BYTEPS_COMPRESSORS = ("onebit", "topk", "randomk", "dithering")
_GRACE_KEYS = (
    "compressor", "memory", "communicator", "world_size", "compress_ratio", "threshold", "quantum_num", "bucket_size",
    "lr", "momentum", "gradient_clipping", "compress_rank", "quantiles", "error_bound", "beta", "gamma",
)  # fmt: skip
_GRACE_MEMORIES = ("none", "residual", "dgc", "efsignsgd", "powersgd")
_GRACE_COMMUNICATORS = ("allreduce", "allgather", "broadcast", "alltoall")
# For each compressor: psrt's setting, and GRACE's key and default for it.
_RATIO = {"ratio": ("compress_ratio", 0.3)}
_GRACE_SETTINGS: dict[str, dict[str, tuple[str, Any]]] = {
    **{name: {} for name in ("none", "fp16", "onebit", "efsignsgd", "signsgd", "terngrad", "natural", "u8bit")},
    **dict.fromkeys(("topk", "randomk", "dgc", "adaq"), _RATIO),
    "signum": {"momentum": ("momentum", 0.9)},
    "threshold": {"threshold": ("threshold", 0.01)},
    "qsgd": {"levels": ("quantum_num", 127), "block": ("bucket_size", 128)},
    "powersgd": {"rank": ("compress_rank", 1)},
    "sketch": {"quantiles": ("quantiles", 64)},
    "inceptionn": {"error_bound": ("error_bound", 2e-10)},
}


class Translation(NamedTuple):
    spec: str
    takes_momentum: bool = False  # Nesterov momentum moves from the optimizer into the codec


def is_foreign(params: Mapping[Any, Any]) -> bool:
    return any(key in params for key in ("compressor", "memory", "communicator", "fp16", "ef"))


def translate(given: Mapping[str, Any]) -> Translation:
    params = {
        key: value.strip().lower() if isinstance(value, str) else value
        for key, value in given.items()
        if value is not None
    }
    if set(params) & (set(_GRACE_KEYS) - set(_BYTEPS_KEYS)):
        return _grace(params)
    byteps_only = set(params) - set(_GRACE_KEYS) or params.get("momentum") == "nesterov"
    return _byteps(params) if byteps_only or params.get("compressor") == "onebit" else _grace(params)


def _check(system: str, params: Mapping[str, Any], keys: tuple[str, ...], **choices: tuple[str, ...]) -> None:
    for key, value in params.items():
        if key not in keys:
            raise SetupError(f"compression: {system} has no parameter {key!r}; it has {', '.join(keys)}")
        if key in choices and value not in choices[key]:
            raise SetupError(
                f"compression: {system}'s {key} is {value!r}, but must be one of {', '.join(choices[key])}"
            )


def _is_on(value: Any) -> bool:
    return bool(value) and value not in ("false", "0", "no", "off")


def _byteps(params: Mapping[str, Any]) -> Translation:
    _check("BytePS", params, _BYTEPS_KEYS, compressor=_BYTEPS_COMPRESSORS, ef=("vanilla",), momentum=("nesterov",))
    name = params.get("compressor") or ("fp16" if _is_on(params.get("fp16")) else "none")
    settings: dict[str, Any] = {"feedback": int("ef" in params), "seed": params.get("seed", 0)}
    if name == "onebit":
        name = "efsignsgd" if _is_on(params.get("scaling")) else "signsgd"
    elif name in _BYTEPS_COMPRESSORS:
        try:
            k = float(params["k"])
        except (KeyError, TypeError, ValueError):
            raise SetupError(f"compression: BytePS's {name} needs a number k, not {params.get('k')!r}") from None
        count = int(k) if k.is_integer() else k
        if name == "dithering":
            settings |= {
                "levels": count,
                "norm": params.get("normalize", "max"),
                "partition": params.get("partition", "linear"),
            }
        else:
            settings |= {"ratio" if k < 1 else "total": count, "block": 65536}
            settings |= {"values": 16} if _is_on(params.get("fp16")) else {}
    settings |= {"momentum": 0.9} if "momentum" in params else {}
    return Translation(spec_of(name, settings), takes_momentum="momentum" in params)


def _grace(params: Mapping[str, Any]) -> Translation:
    _check(
        "GRACE",
        params,
        _GRACE_KEYS,
        compressor=tuple(_GRACE_SETTINGS),
        memory=_GRACE_MEMORIES,
        communicator=_GRACE_COMMUNICATORS,
    )
    name, memory = params.get("compressor", "none"), params.get("memory", "none")
    settings = {setting: params.get(key, default) for setting, (key, default) in _GRACE_SETTINGS[name].items()}
    settings["feedback"] = int(memory != "none")
    if memory == "residual":
        settings |= {key: params[key] for key in ("beta", "gamma") if key in params}
    if memory == "dgc":
        if name not in ("dgc", "topk"):
            raise SetupError(
                f"compression: GRACE's dgc memory clears what a top-k selection sent, so it cannot serve {name}"
            )
        name = "dgc"
        settings |= {
            "momentum": params.get("momentum", 0.9),
            "clip": "rms" if _is_on(params.get("gradient_clipping")) else 0,
        }
    if name in ("topk", "dgc", "adaq"):  # GRACE's workers gather, so they all get the exact union
        settings["downlink"] = "union"
    return Translation(spec_of(name, settings | ({"warmup": 0} if name == "dgc" else {})))
