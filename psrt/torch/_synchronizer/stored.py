"""A model's saved state as it is today, and the migrations from earlier formats. docs/checkpoints.md has them."""

from collections.abc import Mapping
from typing import Any

from psrt.errors import SetupError

VERSION = 3
KEY = "psrt"
_PACE_KEY, _MODELS_KEY = "psrt_pace", "psrt_models"  # of earlier versions
KEYS = frozenset([KEY, _PACE_KEY, _MODELS_KEY])
OWN, WHOLE = "optimizer", "whole"  # in an optimizer's states: the wrapper's own; that of a model without shards


def check_version(saved: Mapping[str, Any], what: str) -> None:
    if saved.get("version", 1) not in range(1, VERSION + 1):
        raise SetupError(f"{what} has version {saved['version']!r}; this psrt reads up to {VERSION}")


def of_model(saved: Any) -> Any:
    """Until version 3 it was the codecs' state alone."""
    if isinstance(saved, Mapping) and "format" in saved:
        return {"version": VERSION, "shard": saved.get("shard", ""), "codecs": saved}
    if isinstance(saved, Mapping):
        check_version(saved, "psrt's part of the state_dict")
    return saved


def of_optimizer(saved: Mapping[str, Any]) -> dict[str, Any]:
    """From its whole dictionary: `states` by owner and shard, and any `names`. They may be changed."""
    own, pace, models = (
        part if isinstance(part := saved.get(key), Mapping) else {} for key in (KEY, _PACE_KEY, _MODELS_KEY)
    )
    for part in (own, pace, models):
        check_version(part, "psrt's part of the state_dict")
    states = {owner: dict(by_shard) for owner, by_shard in own.get("states", {}).items()}
    earlier = [
        (key.replace("compression", OWN, 1), codecs) for key, codecs in own.items() if key.startswith("compression")
    ]
    for key, codecs in [*earlier, *(item for item in models.items() if item[0] != "version")]:
        owner, _, shard = key.partition(" of ")
        states.setdefault(owner, {})[shard or WHOLE] = {"version": VERSION, "shard": shard, "codecs": codecs}
    if pace:
        by_shard, shard = states.setdefault(OWN, {}), pace.get("shard", "")
        by_shard.setdefault(shard or WHOLE, {"version": VERSION, "shard": shard})["pace"] = pace
    kept = {key: own[key] for key in ("names", "by_first_forward") if key in own}
    return {
        "version": VERSION,
        "states": states,
        **kept,
        **({"by_first_forward": True} if models.get("version") == 1 else {}),
    }
