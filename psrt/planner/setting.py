"""A compression setting and a pace, as users type them."""

import contextlib
import os
import re
from typing import Any

from psrt.compression.rules import parse_rules
from psrt.errors import SetupError
from psrt.planner.goal import is_auto, parse_goal
from psrt.planner.plan import Plan, is_plan_path, load_plan
from psrt.sync.policy import LocalSteps, Pace


def check_setting(text: str, source: str = "PSRT_COMPRESSION") -> None:
    """Lets a launcher refuse a mistake before it starts any process."""
    if is_auto(text):
        parse_goal(text, source)
    elif not is_plan_path(text):
        parse_rules(text, source)
    elif os.path.exists(text):  # it may be on the workers' machines only
        load_plan(text)


class AutoPace:
    pass


def read_pace(given: Any, source: str = "pace") -> Pace | Plan | AutoPace | None:
    """None is lockstep. Local steps are written `8`, `8,fragments=4,delay=1`, or as in Python."""
    if given is None or isinstance(given, Pace):
        return given
    text = os.fspath(given).strip() if isinstance(given, str | os.PathLike) else "?"
    if isinstance(given, os.PathLike) or is_plan_path(text):
        if (plan := load_plan(text)).pace is None:
            raise SetupError(f'the plan {text} holds no pace: save it from a run with pace="auto"')
        return plan
    bare = text.lower().strip("'\" ")
    words = re.sub(r"^localsteps\s*\((.*)\)$", r"\1", bare, flags=re.DOTALL).strip().rstrip(",")
    if not bare or words in ("auto", "lockstep", "none"):
        return AutoPace() if words == "auto" else None
    items = [[part.strip() for part in item.split("=", 1)] for item in words.split(",")]
    if len(items[0]) == 1 and re.match(r"[-+.]?\d", items[0][0]):
        items[0].insert(0, "steps")
    if len(items[0]) == 1:
        raise TypeError(
            f'{source} must be LocalSteps(steps), FirstK(k), Async(), "auto" or the path of a plan, but it is {given!r}'
            if source == "pace"
            else f"{source} is {given!r}, but must be auto, a plan, or a period: 8, or 8,fragments=4,delay=1"
        )
    if mistake := _mistake_in(items):
        raise TypeError(f"{source} is {given!r}, but {mistake}")
    return LocalSteps(**{key: _number(value) for key, value in items})


def _mistake_in(items: list[list[str]]) -> str | None:
    keys, known = [item[0] for item in items], LocalSteps.__dataclass_fields__
    for key, *value in items:
        if not value:
            return f"{key!r} is not written as name=value"
        if key not in known:
            return f"{key!r} is none of {', '.join(known)}"
        if keys.count(key) > 1:
            return f"it gives {key} twice"
    return None if "steps" in keys else "it gives no period: start with one, as in 8,fragments=4"


def _number(text: str) -> Any:
    """Anything else stays text, for `LocalSteps` to name."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return None if text == "none" else text


def check_pace(text: str, source: str = "PSRT_PACE") -> None:
    try:
        if os.path.exists(text) or not is_plan_path(text):
            check_pace_of_model(read_pace(text, source))
    except ValueError as error:
        raise SetupError(f"{source}={text!r}: {error}") from None
    except TypeError as error:
        raise SetupError(str(error)) from None


def check_pace_of_model(pace: object) -> None:
    if isinstance(pace, Pace) and (not isinstance(pace, LocalSteps) or pace.quorum):
        raise SetupError(
            f"under DDP and FSDP all ranks take the same number of steps, which {pace} does not keep to: "
            "use LocalSteps without a quorum, or give the bare model's optimizer to DistributedOptimizer"
        )
