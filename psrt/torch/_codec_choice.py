"""Which codec a tensor gets."""

import torch

from psrt.compression.codec import Codec
from psrt.compression.spec import parse_spec
from psrt.config import Config
from psrt.torch import _session

_COMPRESSIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def codec_of(compression: object) -> Codec:
    _session.install_exit_hooks()
    if not isinstance(compression, str):
        raise TypeError(f"compression must be a spec string such as 'rotate:bits=2', not {compression!r}")
    return parse_spec(compression)


def spec_for(codec: Codec, dtype: torch.dtype, length: int, config: Config) -> str:
    """Small tensors and those that are not real floating point stay exact, as does all within one machine."""
    worthwhile = config.uses_servers and length * dtype.itemsize >= config.min_compress_bytes
    gains_nothing = codec.name in ("fp16", "bf16") and dtype.itemsize == 2
    return codec.spec if worthwhile and dtype in _COMPRESSIBLE and not gains_nothing else "none"
