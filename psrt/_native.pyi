import enum
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]

class Kind(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    rotate = 4
    grid = 5
    levels = 6
    onebit = 7
    sign = 8
    vote = 9
    topk = 10
    randomk = 11
    threshold = 12
    blocks = 13
    opaque = 14

class Norm(enum.Enum):
    max = 0
    l2 = 1
    clipped = 2
    power_of_two = 3

class Product(enum.Enum):
    left = 0
    right = 1
    matrix = 2

class Dtype(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    int8 = 4
    int16 = 5
    int32 = 6
    int64 = 7
    uint8 = 8
    uint16 = 9
    uint32 = 10
    uint64 = 11

class Op(enum.Enum):
    sum = 0
    prod = 1
    min = 2
    max = 3
    band = 4
    bor = 5
    bxor = 6

class Format:
    kind: Kind
    block: int
    bits: int
    passes: int
    keep: int
    row_width: int
    levels: int
    norm: Norm
    geometric: bool
    stochastic: bool
    rescaled: bool
    threshold: float
    framed: bool
    mask_bytes: int
    def __init__(
        self,
        kind: Kind,
        block: int = 1,
        bits: int = 1,
        passes: int = 1,
        keep: int = 0,
        row_width: int = 0,
        levels: int = 1,
        norm: Norm = ...,
        geometric: bool = False,
        stochastic: bool = False,
        rescaled: bool = False,
        threshold: float = 0.0,
    ) -> None: ...
    def payload_bytes(self, count: int) -> int: ...
    def locate_blocks(self, payload: memoryview, count: int, out: NDArray[np.uint64]) -> None: ...
    def measure(self, payload: memoryview, count: int) -> int: ...

def reduce(
    dtype: Dtype, op: Op, sources: Sequence[tuple[memoryview, float]], divisor: float, out: memoryview
) -> None: ...
def transcode(
    sources: Sequence[tuple[memoryview, float, Format, int]],
    divisor: float,
    out: memoryview,
    format: Format,
    stream: int,
    first: int,
    count: int,
    shared_stream: int = 0,
    ranges: Floats | None = None,
    loss_scale: float = 1.0,
    memory: tuple[Floats | None, Floats | None, float, Floats | None, Floats | None, float, float, float, bool]
    | None = None,
) -> int: ...
def grid_ranges(format: Format, values: Floats, count: int, shared_stream: int, out: Floats) -> None: ...
def multiply(
    product: Product, matrix: Floats, left: Floats, right: Floats, rows: int, columns: int, rank: int
) -> None: ...
def orthonormalise(vectors: Floats, rank: int, length: int) -> None: ...
def all_finite(format: Format, values: memoryview) -> bool: ...
def copy(source: memoryview, out: memoryview) -> None: ...
def simd_level() -> str: ...
def simd_levels() -> list[str]: ...
def use_simd_level(name: str) -> None: ...
def new_buffer(length: int) -> memoryview: ...
def borrow(address: int, length: int, owner: object) -> memoryview: ...
def lease(memory: memoryview, offset: int, length: int, busy_offset: int) -> memoryview: ...

class Schema:
    def __init__(self, kind: type, parts: Sequence[Schema], optional: bool) -> None: ...
    def read(self, value: Any) -> Any: ...

class Stream:
    ended: bool
    def __init__(self, socket: int, epoll: int, max_frame_bytes: int, waits_for_whole_frames: bool) -> None: ...
    def send_raw(self, data: bytes) -> None: ...
    def send(self, frames: Sequence[bytes | memoryview]) -> None: ...
    def take(self) -> list[list[memoryview] | memoryview]: ...

def wait_for_news(epoll: int, streams: dict[int, Stream], seconds: float) -> list[int]: ...
