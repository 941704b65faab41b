"""What a codec is: a name, checked settings, and a payload format."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from psrt._native import Format

_WORDS = {"true": 1, "yes": 1, "on": 1, "false": 0, "no": 0, "off": 0}


@dataclass(frozen=True)
class Setting:
    default: int | float | None
    kind: type[int] | type[float]
    allows: Callable[[Any], bool]
    expected: str

    def parse(self, text: str) -> int | float:
        with contextlib.suppress(ValueError):
            if self.kind is float:
                value = float(text[:-1]) / 100 if text.endswith("%") else float(text)
            else:
                value = _WORDS[text] if text in _WORDS else int(text)
            if self.allows(value):
                return value
        raise ValueError(self.expected)


def whole(default: int | None, least: int, most: int) -> Setting:
    return Setting(default, int, lambda n: least <= n <= most, f"a whole number from {least} to {most}")


def switch(default: bool) -> Setting:
    return Setting(int(default), int, lambda n: n in (0, 1), "0 or 1")


def power_of_two(default: int, least: int, most: int) -> Setting:
    expected = f"a power of two from {least} to {most}"
    return Setting(default, int, lambda n: least <= n <= most and not n & (n - 1), expected)


def fraction(default: float) -> Setting:
    return Setting(default, float, lambda x: 0 < x <= 1, "a fraction above 0 and at most 1")


class Codec:
    name: ClassVar[str]
    settings: ClassVar[Mapping[str, Setting]] = {}

    def __init__(self, given: Mapping[str, int | float]) -> None:
        """Raises ValueError for settings that are sound alone but not together."""
        self.values: dict[str, Any] = {key: given.get(key, s.default) for key, s in self.settings.items()}
        changed = [f"{key}={value}" for key, value in self.values.items() if value != self.settings[key].default]
        # Canonical, so that ranks that spell one codec differently still agree.
        self.spec = f"{self.name}:{','.join(changed)}" if changed else self.name

    @property
    def feedback(self) -> bool:
        return bool(self.values.get("feedback"))

    @property
    def seed(self) -> int:
        return int(self.values.get("seed", 0))

    def format(self, row_width: int) -> Format | None:
        """None for tensors that travel in their own dtype."""
        raise NotImplementedError
