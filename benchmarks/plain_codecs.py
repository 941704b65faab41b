"""Each codec as it would be written in plain torch, with no bit packing: what psrt's kernels are compared with."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Takes a matrix, and returns a function that decodes it.
Encoder = Callable[[Tensor], Callable[[], Any]]


def _cast(dtype: torch.dtype) -> Encoder:
    return lambda x: x.to(dtype, copy=True).float if dtype != torch.float32 else x.clone().clone


def _levels(levels: int, block: int, scale_of: Callable[[Tensor], Tensor]) -> Encoder:
    def encode(x: Tensor) -> Callable[[], Tensor]:
        x = x.view(-1, block)
        step = scale_of(x) / levels
        codes = (x / step + torch.rand_like(x)).floor_().clamp_(-levels, levels).to(torch.int8)
        return lambda: codes * step

    return encode


def _largest(x: Tensor) -> Tensor:
    return x.abs().amax(1, keepdim=True)


def _rotated(inner: Encoder) -> Encoder:
    def encode(x: Tensor) -> Callable[[], Tensor]:
        matrix = torch.ones(1, 1, device=x.device)
        while len(matrix) < 256:
            matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]], device=x.device) / 2**0.5, matrix)
        matrix = matrix * torch.randn(256, 1, device=x.device).sign()
        decode = inner(x.view(-1, 256) @ matrix)
        return lambda: decode().view(-1, 256) @ matrix.T

    return encode


def _nearest(values: list[float], scale_of: Callable[[Tensor], Tensor]) -> Encoder:
    def encode(x: Tensor) -> Callable[[], Tensor]:
        x, table = x.view(-1, 256), torch.tensor([-v for v in reversed(values)] + values, device=x.device)
        scale = scale_of(x)
        codes = torch.bucketize(x / scale, (table[1:] + table[:-1]) / 2, out_int32=True)
        return lambda: table[codes] * scale

    return encode


def _rms(x: Tensor) -> Tensor:
    return x.square().mean(1, keepdim=True).sqrt()


def _signs(x: Tensor) -> Callable[[], Tensor]:
    x = x.view(-1, 256)
    negative, scale = x < 0, x.abs().mean(1, keepdim=True)
    return lambda: torch.where(negative, -scale, scale)


def _two_means(x: Tensor) -> Callable[[], Tensor]:
    x = x.view(-1, 256)
    negative = x < 0
    below, rest = ((x * side).sum(1, keepdim=True) / side.sum(1, keepdim=True) for side in (negative, ~negative))
    return lambda: torch.where(negative, below, rest)


def _votes(x: Tensor) -> Callable[[], Tensor]:
    negative = x < 0
    return lambda: torch.where(negative, -1.0, 1.0)


def _natural(x: Tensor) -> Callable[[], Tensor]:
    bits = x.view(torch.int32)
    codes = ((bits + torch.randint_like(bits, 1 << 23)) >> 23).to(torch.int16)
    return lambda: (codes.int() << 23).view(torch.float32)


def _some(places_of: Callable[[Tensor], Tensor]) -> Encoder:
    def encode(x: Tensor) -> Callable[[], Tensor]:
        x = x.view(-1)
        places = places_of(x)
        values = x[places]
        return lambda: torch.zeros_like(x).index_put_((places,), values)

    return encode


def _top(ratio: float) -> Encoder:
    return _some(lambda x: x.abs().topk(int(ratio * len(x)), sorted=False).indices)


def _sketch(x: Tensor) -> Callable[[], Tensor]:
    x = x.view(-1, 16384)
    ordered = x.sort().values.view(-1, 64, 256)
    codes, means = torch.searchsorted(ordered[:, :-1, -1].contiguous(), x), ordered.mean(2)
    return lambda: means.gather(1, codes)


def _inceptionn(x: Tensor) -> Callable[[], Tensor]:
    steps = (x / 2e-5).round()
    masks = [(steps.abs() > low) & (steps.abs() <= high) for low, high in ((0, 127), (127, 32767), (32767, 1e38))]
    parts = [steps[mask].to(kind) for mask, kind in zip(masks, (torch.int8, torch.int16, torch.float32), strict=True)]

    def decode() -> Tensor:
        out = torch.zeros_like(x)
        for mask, part in zip(masks, parts, strict=True):
            out[mask] = part * 2e-5
        return out

    return decode


def _nonzero_blocks(x: Tensor) -> Callable[[], Tensor]:
    x = x.view(-1, 64)
    used = x.any(1)
    values = x[used]
    return lambda: torch.zeros_like(x).index_put_((used,), values)


def _low_rank(x: Tensor) -> Callable[[], Tensor]:
    left = torch.linalg.qr(x @ torch.randn(x.shape[1], 4, device=x.device)).Q
    right = left.T @ x
    return lambda: left @ right


ENCODERS: dict[str, Encoder] = {
    "none": _cast(torch.float32),
    "fp16": _cast(torch.float16),
    "bf16": _cast(torch.bfloat16),
    "sparse": _nonzero_blocks,
    "rotate": _rotated(_nearest([0.4528, 1.5104], _rms)),
    "quant": _levels(7, 256, _largest),
    "thc": _rotated(_levels(7, 2048, _largest)),
    "qsgd": _levels(127, 128, lambda x: x.norm(dim=1, keepdim=True)),
    "dithering": _levels(127, 128, _largest),
    "terngrad": _levels(1, 512, lambda x: torch.minimum(_largest(x), 2.5 * _rms(x))),
    "natural": _natural,
    "u8bit": _nearest([(level / 127) ** 3 for level in range(128)], _largest),
    "sketch": _sketch,
    "inceptionn": _inceptionn,
    "onebit": _two_means,
    "efsignsgd": _signs,
    "signsgd": _votes,
    "signum": _votes,
    "topk": _top(0.01),
    "dgc": _top(0.01),
    "threshold": _some(lambda x: (x.abs() > 0.01).nonzero().squeeze(1)),
    "adaq": _top(0.03),
    "randomk": _some(lambda x: torch.randperm(len(x), device=x.device)[: len(x) // 10]),
    "powersgd": _low_rank,
}
