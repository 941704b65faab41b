"""What a `compression=` argument means, and which codec a tensor gets."""

from typing import Any, NamedTuple

import torch

from psrt.compression.codec import Codec
from psrt.compression.spec import parse_spec
from psrt.config import Config
from psrt.torch import _session
from psrt.torch.compression import FP16Compressor, NoneCompressor

_COMPRESSIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_BUILT_IN = {NoneCompressor: "none", FP16Compressor: "fp16"}


class Choice(NamedTuple):
    codec: Codec
    compressor: Any = None  # the user's own, which runs before the codec

    def spec_for(self, dtype: torch.dtype, length: int, config: Config) -> str:
        """Small tensors and those that are not real floating point stay exact, as does all within one machine."""
        worthwhile = config.uses_servers and length * dtype.itemsize >= config.min_compress_bytes
        gains_nothing = self.codec.name in ("fp16", "bf16") and dtype.itemsize == 2
        return self.codec.spec if worthwhile and dtype in _COMPRESSIBLE and not gains_nothing else "none"


def choose(compression: Any) -> Choice:
    _session.install_exit_hooks()
    if isinstance(compression, str):
        return Choice(parse_spec(compression))
    kind = compression if isinstance(compression, type) else type(compression)
    if kind in _BUILT_IN:
        return Choice(parse_spec(_BUILT_IN[kind]))
    if hasattr(compression, "compress") and hasattr(compression, "decompress"):
        return Choice(parse_spec("none"), compression)
    raise TypeError(
        "compression must be a spec string such as 'rotate:bits=2', or have compress and decompress methods, "
        f"but it is {compression!r}"
    )


def choose_for_gradients(compression: Any) -> Choice:
    """Joins the job if need be, but only once an explicit argument has proved sound."""
    return choose(_session.start().engine.config.compression if compression is None else compression)
