"""Spec strings: `name` or `name:key=value,key=value`, in any letter case, with spaces allowed."""

import functools

from psrt.compression.casts import BrainFloat, Half, Uncompressed
from psrt.compression.codec import Codec
from psrt.compression.quantizers import OneBit, Rotate
from psrt.compression.sparsifiers import TopK
from psrt.errors import SetupError

CODECS: dict[str, type[Codec]] = {codec.name: codec for codec in (Uncompressed, Half, BrainFloat, Rotate, OneBit, TopK)}


@functools.lru_cache(maxsize=256)
def parse_spec(spec: str, source: str = "compression") -> Codec:
    """`source` names where the user typed the spec."""
    try:
        return _parse(spec.lower())
    except ValueError as reason:
        raise SetupError(f"{source}={spec!r}: {reason}") from None


def _parse(spec: str) -> Codec:
    name, _, rest = (part.strip() for part in spec.partition(":"))
    codec = CODECS.get(name or ("" if rest else "none"))
    if codec is None:
        hint = "; settings follow a colon, as in rotate:bits=2" if "=" in name else ""
        raise ValueError(f"unknown codec {name!r}; the codecs are {', '.join(CODECS)}{hint}")
    given: dict[str, int | float] = {}
    for item in filter(str.strip, rest.split(",")):
        key, equals, text = (part.strip() for part in item.partition("="))
        if key not in codec.settings:
            known = f"its settings are {', '.join(codec.settings)}" if codec.settings else "it takes none"
            raise ValueError(f"{codec.name} has no setting {key!r}; {known}")
        if not equals:
            raise ValueError(f"{key} needs a value, as in {key}=1")
        if key in given:
            raise ValueError(f"{key} is given twice")
        try:
            given[key] = codec.settings[key].parse(text)
        except ValueError as expected:
            raise ValueError(f"{key} is {text!r}, but must be {expected}") from None
    return codec(given)
