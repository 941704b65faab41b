"""Every codec, by name: psrt's own, and those that installed packages declare. No code ever crosses the wire."""

from importlib import metadata

from psrt.compression import casts, numpy_codecs, quantizers, signs, sparsifiers, summable
from psrt.compression.codec import Codec
from psrt.compression.plugin import NumpyCodec

ENTRY_POINT_GROUP = "psrt.codecs"

_OWN: tuple[type[Codec], ...] = (
    casts.Uncompressed, casts.Half, casts.BrainFloat, casts.NonzeroBlocks,
    quantizers.Rotate, quantizers.Quant, summable.Thc, quantizers.Qsgd, quantizers.Dithering, quantizers.TernGrad,
    quantizers.Natural, numpy_codecs.U8Bit, numpy_codecs.Sketch, numpy_codecs.Inceptionn,
    signs.OneBit, signs.EfSignSgd, signs.SignSgd, signs.Signum,
    sparsifiers.TopK, sparsifiers.Dgc, sparsifiers.Threshold, numpy_codecs.AdaQ, sparsifiers.RandomK, summable.PowerSgd,
    sparsifiers.SparseLoCo,
)  # fmt: skip
BUILT_IN = {codec.name: codec for codec in _OWN}


def _entry_points() -> dict[str, metadata.EntryPoint]:
    return {point.name.lower(): point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}


def codec_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(_entry_points())]))


def codec_named(name: str) -> type[Codec]:
    """Raises ValueError."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    point = _entry_points().get(name)
    if point is None:
        hint = "; settings follow a colon, as in rotate:bits=2" if "=" in name else ""
        raise ValueError(f"unknown codec {name!r}; the codecs are {', '.join(codec_names())}{hint}")
    try:
        loaded = point.load()
    except Exception as error:
        raise ValueError(f"the plug-in {name} ({point.value}) failed to load: {error!r}") from None
    if not (isinstance(loaded, type) and issubclass(loaded, NumpyCodec) and getattr(loaded, "name", None) == name):
        raise ValueError(f"the plug-in {name} ({point.value}) must be a psrt.codecs.NumpyCodec whose name is {name!r}")
    return loaded
