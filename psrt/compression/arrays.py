"""Arrays and names as the plain bytes that native code works on."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def bytes_of(array: Floats) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def floats_of(memory: memoryview) -> Floats:
    return np.frombuffer(memory, np.float32)


def encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
