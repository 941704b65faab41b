import enum
from collections.abc import Sequence

class Kind(enum.Enum):
    float16 = 0
    bfloat16 = 1
    float32 = 2
    float64 = 3
    rotate = 4
    onebit = 5
    topk = 6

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
    def __init__(
        self, kind: Kind, block: int = 1, bits: int = 1, passes: int = 1, keep: int = 0, row_width: int = 0
    ) -> None: ...
    @property
    def block(self) -> int: ...
    def payload_bytes(self, count: int) -> int: ...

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
    residual: memoryview | None = None,
    next_residual: memoryview | None = None,
) -> None: ...
def all_finite(format: Format, values: memoryview) -> bool: ...
def copy(source: memoryview, out: memoryview) -> None: ...
def simd_level() -> str: ...
def simd_levels() -> list[str]: ...
def use_simd_level(name: str) -> None: ...
