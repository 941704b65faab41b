"""Spec strings: `name` or `name:key=value,key=value`, in any letter case, with spaces allowed."""

import functools
from collections.abc import Mapping
from typing import Any

from psrt.compression.codec import Codec
from psrt.compression.registry import codec_named
from psrt.compression.settings import COMMON, Setting
from psrt.compression.sparsifiers import TopK, Union
from psrt.errors import SetupError

_DOWNLINK = "downlink."


@functools.lru_cache(maxsize=256)
def parse_spec(spec: str, source: str = "compression") -> Codec:
    """`source` names where the user typed the spec."""
    try:
        return _parse(spec.lower())
    except ValueError as reason:
        raise SetupError(f"{source}={spec!r}: {reason}") from None


def _parse(spec: str) -> Codec:
    name, _, rest = (part.strip() for part in spec.partition(":"))
    kind = codec_named(name or ("" if rest else "none"))
    texts: dict[str, str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, _, text = (part.strip() for part in item.partition("="))
        key = "dense_warmup" if key == "warmup" and key not in kind.settings else key
        if key in texts:
            raise ValueError(f"{key} is given twice")
        texts[key] = text
    of_downlink = {key.removeprefix(_DOWNLINK): texts.pop(key) for key in list(texts) if key.startswith(_DOWNLINK)}
    downlink = _downlink(kind, texts.pop("downlink", kind.default_downlink), of_downlink)
    given = _read(kind.name, kind.known_settings(), texts, also=["downlink"] * kind.takes_downlink)
    if isinstance(downlink, Union) and issubclass(kind, TopK):
        downlink.block = given.get("block", kind.settings["block"].default)
    return kind(given, downlink)


def _downlink(uplink: type[Codec], name: str, texts: Mapping[str, str]) -> Codec | None:
    if name == "same" and not texts:
        return None
    if not uplink.takes_downlink:
        how = "by their senders" if uplink.only_for_means else "without decoding them"
        raise ValueError(f"servers combine {uplink.name}'s payloads {how}, so it takes no other downlink")
    if name == "same":
        raise ValueError(f"name the downlink to give it settings, as in downlink={uplink.name}")
    kind = Union if name == "union" else codec_named("none" if name == "dense" else name)
    if not kind.serves_as_downlink:
        raise ValueError(f"{kind.name} works only from the workers on, so it cannot be a downlink")
    own = {key: setting for key, setting in kind.settings.items() if key not in COMMON}
    return kind(_read(f"the downlink {kind.name}", own, texts, also=[]))


def _read(owner: str, settings: Mapping[str, Setting], texts: Mapping[str, str], also: list[str]) -> dict[str, Any]:
    given = {}
    for key, text in texts.items():
        if key not in settings:
            known = f"its settings are {', '.join([*settings, *also])}" if settings else "it takes none"
            raise ValueError(f"{owner} has no setting {key!r}; {known}")
        if not text:
            raise ValueError(f"{key} needs a value, as in {key}=1")
        try:
            given[key] = settings[key].parse(text)
        except ValueError as expected:
            raise ValueError(f"{key} is {text!r}, but must be {expected}") from None
    return given
