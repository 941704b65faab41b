"""The settings that a spec string may give a codec."""

import contextlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_SWITCHES = {"1": 1, "true": 1, "yes": 1, "on": 1, "0": 0, "false": 0, "no": 0, "off": 0}


@dataclass(frozen=True)
class Setting:
    default: Any
    read: Callable[[str], Any]  # raises ValueError or KeyError
    allows: Callable[[Any], bool]
    expected: str

    def parse(self, text: str) -> Any:
        with contextlib.suppress(ValueError, KeyError):
            if self.allows(value := self.read(text)):
                return value
        raise ValueError(self.expected)


def read_real(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


def whole(default: int | None, least: int, most: int) -> Setting:
    return Setting(default, int, lambda n: least <= n <= most, f"a whole number from {least} to {most}")


def switch(default: bool) -> Setting:
    return Setting(int(default), _SWITCHES.__getitem__, lambda _: True, "0 or 1")


def power_of_two(default: int, least: int, most: int) -> Setting:
    expected = f"a power of two from {least} to {most}"
    return Setting(default, int, lambda n: least <= n <= most and not n & (n - 1), expected)


def fraction(default: float) -> Setting:
    return Setting(default, read_real, lambda x: 0 < x <= 1, "a fraction above 0 and at most 1")


def positive(default: float) -> Setting:
    return Setting(default, read_real, lambda x: 1e-37 < x < 1e37, "a number above 0")


def one_of(default: str, *others: str, synonyms: Mapping[str, str] | None = None) -> Setting:
    words = default, *others
    return Setting(
        default, lambda text: (synonyms or {}).get(text, text), words.__contains__, f"one of {', '.join(words)}"
    )


def momentum(default: float) -> Setting:
    return Setting(default, read_real, lambda x: 0 <= x < 1, "a number from 0 up to, but not including, 1")


COMMON: Mapping[str, Setting] = {
    "feedback": one_of(
        "auto",
        "0",
        "1",
        "worker",
        "server",
        synonyms={**{k: str(v) for k, v in _SWITCHES.items()}, "both": "1", "none": "0"},
    ),
    "beta": fraction(1.0),
    "gamma": positive(1.0),
    "momentum": momentum(0.0),
    "nesterov": switch(True),
    "clip": Setting(
        0.0,
        lambda text: text if text in ("rms", "median") else read_real(text),
        lambda x: x in ("rms", "median") or 0 <= x < math.inf,
        "the largest norm for a rank's gradient, rms or median",
    ),
    "dense_warmup": whole(0, 0, 2**40),
    "seed": whole(0, 0, 2**63 - 1),
    "device": one_of("auto", "cpu"),
}
